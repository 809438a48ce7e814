//! The chosen profile of AWS's two files, which aws-config parses.

#![allow(
    deprecated,
    reason = "aws-config's own loader takes the files under these names"
)]

use std::error::Error as _;
use std::path::PathBuf;

use aws_config::profile::ProfileSet;
use aws_config::profile::profile_file::{ProfileFileKind, ProfileFiles};
use aws_config::{BehaviorVersion, ConfigLoader, Region};
use aws_types::os_shim_internal::{Env, Fs};

use super::variables::variable;
use crate::Location;

/// It has no `Debug`, as the files hold secrets.
pub(super) struct Profile {
    name: String,
    files: ProfileFiles,
    sections: ProfileSet,
}

impl Profile {
    /// aws-config takes a file that it cannot read or parse for an empty one, and would then send a private store's
    /// requests to Amazon. So the files are read here, and such a file is an error.
    pub(super) async fn load() -> Result<Self, String> {
        let name = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
        let config = read(ProfileFileKind::Config, "AWS_CONFIG_FILE", "config").await?;
        let credentials = read(
            ProfileFileKind::Credentials,
            "AWS_SHARED_CREDENTIALS_FILE",
            "credentials",
        )
        .await?;
        let files = ProfileFiles::builder()
            .with_contents(ProfileFileKind::Config, &config)
            .with_contents(ProfileFileKind::Credentials, credentials)
            .build();
        let sections = parse(&files, &name).await?;
        let profile = Self {
            name,
            files,
            sections,
        };
        if let Some(services) = profile.get("services")
            && !has_services(&config, services)
        {
            return Err(format!(
                "the profile {} names [services {services}], which AWS's config file lacks",
                profile.name
            ));
        }
        Ok(profile)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.sections.get(key).filter(|value| !value.is_empty())
    }

    /// A setting that is indented under the profile's `s3 =`. aws-config hands these over as one text.
    pub(super) fn get_s3(&self, key: &str) -> Option<&str> {
        let settings = self.get("s3")?.lines();
        let mut settings = settings.filter_map(|line| line.split_once('='));
        let (_, value) = settings.find(|(name, _)| name.trim() == key)?;
        value.split_whitespace().next()
    }

    /// Unlike aws-config's own chain, this never asks the EC2 metadata address, which stalls on any other machine.
    pub(super) fn region(&self) -> String {
        variable("AWS_REGION")
            .or_else(|| variable("AWS_DEFAULT_REGION"))
            .or_else(|| self.get("region").map(str::to_owned))
            .unwrap_or_else(|| "us-east-1".into())
    }

    pub(super) fn loader(&self) -> ConfigLoader {
        aws_config::defaults(BehaviorVersion::latest())
            .profile_files(self.files.clone())
            .profile_name(&self.name)
            .region(Region::new(self.region()))
    }

    pub(super) fn check_exists(&self) -> Result<(), String> {
        let name = &self.name;
        if name != "default" && self.sections.get_profile(name).is_none() {
            return Err(format!(
                "AWS_PROFILE names the profile {name}, which neither of AWS's two files has"
            ));
        }
        Ok(())
    }

    /// Fails on the slips that aws-config passes over, to go on with the machine's role.
    pub(super) fn check_keys(&self) -> Result<(), String> {
        self.check_exists()?;
        let name = &self.name;
        if let Some(source) = self.get("source_profile")
            && self.get("role_arn").is_some()
            && self.sections.get_profile(source).is_none()
        {
            return Err(format!(
                "the profile {name} has source_profile = {source}, which neither of AWS's two files has"
            ));
        }
        if self.get("aws_access_key_id").is_some() != self.get("aws_secret_access_key").is_some() {
            return Err(format!(
                "the profile {name} has only one of aws_access_key_id and aws_secret_access_key"
            ));
        }
        Ok(())
    }
}

/// The text of one file, which is known to parse. It is empty if there is no such file.
async fn read(kind: ProfileFileKind, place: &str, file_name: &str) -> Result<String, String> {
    let path = PathBuf::from(variable(place).unwrap_or_else(|| format!("~/.aws/{file_name}")));
    let path = match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    };
    if !path.is_file() {
        return Ok(String::new());
    }
    let text = Location::local(&path).read_text();
    let text = unindent(&text.map_err(|error| error.to_string())?);
    let alone = ProfileFiles::builder().with_contents(kind, &text).build();
    match parse(&alone, "default").await {
        Ok(_) => Ok(text),
        Err(cause) => Err(format!("cannot parse {} {cause}", path.display())),
    }
}

async fn parse(files: &ProfileFiles, name: &str) -> Result<ProfileSet, String> {
    let name = Some(name.to_owned().into());
    let sections = aws_config::profile::load(&Fs::real(), &Env::real(), files, name).await;
    sections.map_err(|error| {
        // Such as "error parsing  on line 3:\n  Expected ...", which quotes nothing from the file.
        let text = error.source().unwrap_or(&error).to_string();
        let words = text.trim_start_matches("error parsing").split_whitespace();
        words.collect::<Vec<_>>().join(" ")
    })
}

/// The AWS CLI reads with Python's configparser, for which a line continues a setting only if it is indented further
/// than that setting. For aws-config, any indented line does.
fn unindent(text: &str) -> String {
    let mut result = String::new();
    let mut setting_indent = None;
    for line in text.lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        if content.is_empty() || content.starts_with(['#', ';']) {
            // The line stays, empty, so that errors give the right line number.
        } else if setting_indent.is_some_and(|setting_indent| indent > setting_indent) {
            result.push_str(line);
        } else {
            setting_indent = (!content.starts_with('[')).then_some(indent);
            result.push_str(content);
        }
        result.push('\n');
    }
    result
}

/// aws-config can look up a setting of such a section, but not whether the section exists.
fn has_services(config: &str, name: &str) -> bool {
    config
        .lines()
        .filter_map(|line| line.strip_prefix('[')?.split_once(']'))
        .any(|(header, _)| header.split_whitespace().eq(["services", name]))
}
