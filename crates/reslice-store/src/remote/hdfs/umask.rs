//! The cluster's umask. Applying it is the client's job, and the native client neither does so nor shows its settings.

use std::path::{Path, PathBuf};
use std::{env, fs};

const SETTING: &str = "fs.permissions.umask-mode";
const DEFAULT: u32 = 0o022;
/// For a configuration that cannot be read, and so may ask for any umask.
const STRICTEST: u32 = 0o077;

/// The umask in the configuration that the client reads.
pub(super) fn configured() -> Result<u32, String> {
    let in_home = || env::var_os("HADOOP_HOME").map(|home| Path::new(&home).join("etc/hadoop"));
    let Some(folder) = env::var_os("HADOOP_CONF_DIR")
        .map(PathBuf::from)
        .or_else(in_home)
    else {
        return Ok(DEFAULT);
    };
    // The first of these overrides the second.
    for file in ["hdfs-site.xml", "core-site.xml"].map(|name| folder.join(name)) {
        let Ok(xml) = fs::read_to_string(&file) else {
            continue;
        };
        let Ok(setting) = setting_in(&xml) else {
            return Ok(STRICTEST);
        };
        if let Some(text) = setting {
            let problem = || {
                format!(
                    "{SETTING} in {} is {text:?}; write it like 027",
                    file.display()
                )
            };
            return parse(&text).ok_or_else(problem);
        }
    }
    Ok(DEFAULT)
}

fn setting_in(xml: &str) -> Result<Option<String>, roxmltree::Error> {
    let options = roxmltree::ParsingOptions {
        allow_dtd: true,
        ..Default::default()
    };
    let document = roxmltree::Document::parse_with_options(xml, options)?;
    let field = |property: &roxmltree::Node, name: &str| {
        let child = property.children().find(|child| child.has_tag_name(name))?;
        Some(child.text()?.trim().to_owned())
    };
    let mut properties = document
        .descendants()
        .filter(|node| node.has_tag_name("property"));
    let last = properties.rfind(|property| field(property, "name").as_deref() == Some(SETTING));
    Ok(last.and_then(|property| field(&property, "value")))
}

/// Octal, or the bits to keep as in `u=rwx,g=rx,o=`. Hadoop 2.7's `UmaskParser.java` takes both.
fn parse(text: &str) -> Option<u32> {
    if let Ok(mask) = u32::from_str_radix(text, 8) {
        return (mask <= 0o1777).then_some(mask & 0o777);
    }
    let mut kept = 0;
    for clause in text
        .split(',')
        .map(str::trim)
        .filter(|clause| !clause.is_empty())
    {
        let (people, rights) = clause.split_once(['=', '+', '-'])?;
        let people = bits(
            people,
            &[('u', 0o700), ('g', 0o070), ('o', 0o007), ('a', 0o777)],
        )?;
        let people = if people == 0 { 0o777 } else { people };
        if !clause.contains('-') {
            kept |= people & bits(rights, &[('r', 0o444), ('w', 0o222), ('x', 0o111)])?;
        }
    }
    Some(0o777 & !kept)
}

fn bits(letters: &str, meanings: &[(char, u32)]) -> Option<u32> {
    let meaning = |letter| {
        meanings
            .iter()
            .find(|(known, _)| *known == letter)
            .map(|(_, bits)| *bits)
    };
    letters
        .chars()
        .try_fold(0, |all, letter| Some(all | meaning(letter)?))
}

#[test]
fn a_umask_is_octal_or_symbolic() {
    assert_eq!(parse("027"), Some(0o027));
    assert_eq!(parse("0077"), Some(0o077));
    assert_eq!(parse("u=rwx,g=rx,o="), Some(0o027));
    assert_eq!(parse("private"), None);
    let xml = "<configuration><property><name> fs.permissions.umask-mode </name><value>\n007\n</value></property>\
               <!-- <property><name>fs.permissions.umask-mode</name><value>000</value></property> --></configuration>";
    assert_eq!(setting_in(xml), Ok(Some("007".into())));
}
