//! Runs the `console` blocks of the README and the docs, so that no page shows a command that does not work.
//!
//! A page's `$ ` lines run in one shell, in a scratch folder with a copy of `tests/corpus`, and each must succeed.
//! The other lines must appear in that command's output, in order; `...` stands for anything.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{BINARY, Scratch, copy, corpus, outcome, repository};

const DIVIDER: &str = "<<<next command>>>";

#[derive(Default)]
struct Example {
    command: String,
    output: Vec<String>,
}

fn pages(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                pages(&path)
            } else {
                vec![path]
            }
        })
        .filter(|path| path.extension().is_some_and(|e| e == "md"))
        .collect()
}

fn all_pages() -> Vec<PathBuf> {
    [
        vec![repository().join("README.md")],
        pages(&repository().join("docs")),
    ]
    .concat()
}

fn examples(page: &str) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    for block in page
        .split("```console\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
    {
        let mut lines = block.lines();
        let mut here_document = None::<String>;
        while let Some(line) = lines.next() {
            let Some(command) = line.strip_prefix("$ ") else {
                examples.last_mut().unwrap().output.push(line.into());
                continue;
            };
            let mut command = command.to_owned();
            here_document = command
                .split_once("<<")
                .map(|(_, rest)| {
                    rest.split(['\'', ' '])
                        .find(|word| !word.is_empty())
                        .unwrap()
                        .into()
                })
                .or(here_document);
            while command.ends_with('\\') || here_document.is_some() {
                let line = lines.next().unwrap();
                here_document.take_if(|end| end == line);
                command = format!("{command}\n{line}");
            }
            examples.push(Example {
                command,
                ..Example::default()
            });
        }
    }
    examples
}

fn run(page: &Path, examples: &[Example]) {
    let scratch = Scratch::empty();
    copy(&corpus(""), &scratch.path("tests/corpus"));
    let script: String = examples
        .iter()
        .map(|example| format!("{}\necho \"{DIVIDER}$?\"\n", example.command))
        .collect();
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let shown = outcome(
        Command::new("bash")
            .args(["-c", &format!("exec 2>&1\n{script}")])
            .env("PATH", path)
            .current_dir(scratch.path("")),
    )
    .stdout;
    let mut rest = shown.as_str();
    for Example { command, output } in examples {
        let (mut said, after) = rest
            .split_once(DIVIDER)
            .unwrap_or_else(|| panic!("{}: {command}\n{rest}", page.display()));
        let (status, whole);
        (status, rest) = after.split_once('\n').unwrap();
        whole = said;
        assert_eq!(status, "0", "{}: {command}\n{whole}", page.display());
        for text in output
            .iter()
            .flat_map(|line| line.split("..."))
            .map(str::trim)
        {
            said = said
                .split_once(text)
                .unwrap_or_else(|| {
                    panic!("{}: {command}\nlacks {text:?}:\n{whole}", page.display())
                })
                .1;
        }
    }
}

#[test]
fn every_example_runs_and_prints_what_its_page_shows() {
    let mut count = 0;
    for page in all_pages() {
        let examples = examples(&fs::read_to_string(&page).unwrap());
        if !examples.is_empty() {
            run(&page, &examples);
        }
        count += examples.len();
    }
    assert!(count > 20, "only {count} examples were found");
}

#[test]
fn every_link_leads_to_a_file() {
    for page in all_pages() {
        for link in fs::read_to_string(&page)
            .unwrap()
            .split("](")
            .skip(1)
            .map(|rest| rest.split([')', '#']).next().unwrap())
        {
            assert!(
                link.starts_with("http") || page.parent().unwrap().join(link).exists(),
                "{}: {link}",
                page.display()
            );
        }
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let page = fs::read_to_string(repository().join("docs/guarantees.md")).unwrap();
    let named: Vec<_> = page
        .split('`')
        .filter_map(|code| code.split_once(".rs::"))
        .collect();
    assert!(named.len() > 15);
    for (file, test) in named {
        let paths = fs::read_dir(repository().join("crates"))
            .unwrap()
            .map(|entry| entry.unwrap().path().join(format!("tests/{file}.rs")));
        let has_it = |path: PathBuf| {
            fs::read_to_string(path).is_ok_and(|source| source.contains(&format!("fn {test}(")))
        };
        assert!(paths.into_iter().any(has_it), "{file}.rs has no {test}");
    }
}
