//! Runs the `console` blocks of the README and the docs, so that no page shows a command that does not work.
//!
//! A page's `$ ` lines run in one shell, in a scratch folder with a copy of `tests/corpus`, and each must succeed.
//! The other lines must appear in that command's output, in order; `...` stands for anything.
//!
//! Each line between `<!-- setup` and `-->` is a command too, which readers do not see. It puts a sample where a user
//! would have a run, with the functions of tests/docs-setup.sh.
//! tests/python/test_docs.py runs the `sh` and `python` blocks.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{BINARY, Scratch, copy, corpus, outcome, repository};

const DIVIDER: &str = "<<<next command>>>";

struct Example {
    command: String,
    output: Vec<String>,
}

impl Example {
    fn new(command: String) -> Self {
        Self {
            command,
            output: Vec::new(),
        }
    }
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
    let mut examples = Vec::new();
    let mut lines = page.lines();
    while let Some(line) = lines.next() {
        if line == "<!-- setup" {
            let commands = lines.by_ref().take_while(|line| *line != "-->");
            examples.extend(commands.map(|command| Example::new(command.into())));
        } else if line == "```console" {
            let block = lines.by_ref().take_while(|line| *line != "```");
            examples.extend(console_examples(block));
        }
    }
    examples
}

fn console_examples<'a>(mut lines: impl Iterator<Item = &'a str>) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    while let Some(line) = lines.next() {
        let Some(command) = line.strip_prefix("$ ") else {
            examples.last_mut().unwrap().output.push(line.into());
            continue;
        };
        let mut here_document_end = command
            .split_once("<<")
            .and_then(|(_, rest)| rest.split(['\'', ' ']).find(|word| !word.is_empty()));
        let mut command = command.to_owned();
        while command.ends_with('\\') || here_document_end.is_some() {
            let line = lines.next().unwrap();
            here_document_end.take_if(|end| *end == line);
            command = format!("{command}\n{line}");
        }
        examples.push(Example::new(command));
    }
    examples
}

/// Runs a page's commands. The error describes the first that fails, or that prints something else.
fn run(examples: &[Example]) -> Result<(), String> {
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
            .env("BASH_ENV", repository().join("tests/docs-setup.sh"))
            .current_dir(scratch.path("")),
    )
    .stdout;
    let mut rest = shown.as_str();
    for Example { command, output } in examples {
        let Some((printed, after)) = rest.split_once(DIVIDER) else {
            return Err(format!("{command}\nended the shell:\n{rest}"));
        };
        let status;
        (status, rest) = after.split_once('\n').unwrap();
        if status != "0" {
            return Err(format!("{command}\nexited with {status}:\n{printed}"));
        }
        if let Some(text) = first_missing(output, printed) {
            return Err(format!("{command}\nlacks {text:?}:\n{printed}"));
        }
    }
    Ok(())
}

/// The first text of the `expected` lines that is not in `printed`, or is out of order.
fn first_missing<'a>(expected: &'a [String], mut printed: &str) -> Option<&'a str> {
    let texts = expected.iter().flat_map(|line| line.split("..."));
    for text in texts.map(str::trim) {
        match printed.split_once(text) {
            Some((_, after)) => printed = after,
            None => return Some(text),
        }
    }
    None
}

#[test]
fn every_example_runs_and_prints_what_its_page_shows() {
    let mut count = 0;
    let mut failures = Vec::new();
    for page in all_pages() {
        let examples = examples(&fs::read_to_string(&page).unwrap());
        if examples.is_empty() {
            continue;
        }
        count += examples.len();
        if let Err(failure) = run(&examples) {
            failures.push(format!("{}: {failure}", page.display()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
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
