//! `-h` fits a screen, `--help` has every flag, and each command offers only the formats that it writes.

mod support;

use std::collections::BTreeSet;

use support::{Scratch, outcome};

const MOST_LINES: usize = 28;
const COLUMNS: usize = 100;

fn help(line: &str) -> String {
    let scratch = Scratch::empty();
    let mut command = scratch.command(line.split_whitespace());
    let outcome = outcome(command.env("COLUMNS", COLUMNS.to_string()));
    assert_eq!(outcome.status, Some(0), "{line}: {}", outcome.stderr);
    outcome.stdout
}

/// `command` and all commands under it, as its help lists them.
fn with_subcommands(command: &str) -> Vec<String> {
    let text = help(&format!("{command} -h"));
    let listed = text
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next())
        .filter(|name| *name != "help");
    let mut commands = vec![command.to_owned()];
    commands.extend(listed.flat_map(|name| with_subcommands(&format!("{command} {name}"))));
    commands
}

/// The flags that have a row in a help text, in their order.
fn flags(text: &str) -> Vec<&str> {
    text.lines()
        .filter(|line| line.starts_with("      --") || line.starts_with("  -"))
        .filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--")))
        .collect()
}

/// The values that the help of `command` gives for `--to`.
fn offered_formats(command: &str) -> BTreeSet<String> {
    let text = help(&format!("{command} --help"));
    let words: Vec<_> = text.split_whitespace().collect();
    let text = words.join(" ");
    let (_, rest) = text.split_once("--to <FORMAT>").unwrap_or_default();
    let (_, rest) = rest.split_once("[possible values: ").unwrap_or_default();
    let (list, _) = rest.split_once(']').unwrap_or_default();
    list.split(", ").map(String::from).collect()
}

#[test]
fn the_short_help_of_every_command_fits_a_screen() {
    let commands = with_subcommands("");
    assert!(commands.contains(&" strategy make".into()), "{commands:?}");
    for command in commands {
        let text = help(&format!("{command} -h"));
        assert!(text.lines().count() <= MOST_LINES, "{text}");
        assert!(text.lines().all(|line| line.len() <= COLUMNS), "{text}");
        assert!(text.contains("see more with '--help'"), "{text}");
    }
}

#[test]
fn the_long_help_has_the_common_flags_first_and_then_all_others() {
    for (command, first, rare) in [
        ("convert", "--dtype", "--name-map"),
        ("reshard", "--world-size", "--expert-tensor-parallel-size"),
        ("diff", "--atol", "--strategy-b"),
        ("latest", "--print", "--threads"),
    ] {
        let [short, long] = ["-h", "--help"].map(|flag| help(&format!("{command} {flag}")));
        let mut common = flags(&short);
        assert_eq!(common.pop(), Some("--help"));
        assert_eq!(common[0], first);
        assert!(!common.contains(&rare), "{short}");
        assert!(flags(&long).starts_with(&common), "{long}");
        assert!(flags(&long).contains(&rare), "{long}");
    }
}

#[test]
fn a_global_flag_works_before_and_after_the_command() {
    let scratch = Scratch::empty();
    for line in ["--json models", "models --json"] {
        assert!(scratch.ok(line).stdout.starts_with('['), "{line}");
    }
}

#[test]
fn each_command_offers_just_the_formats_that_it_writes() {
    let scratch = Scratch::empty();
    let all = offered_formats("plan");
    assert!(all.contains("gguf") && all.contains("zero"), "{all:?}");
    for (command, places, other_verb) in [
        ("convert", "absent out", "reshard"),
        ("average", "absent gone -o out", "reshard"),
        ("watch", "absent out --once", "reshard"),
        ("reshard", "absent out", "convert"),
    ] {
        let offered = offered_formats(command);
        assert!(offered.is_subset(&all) && offered != all, "{offered:?}");
        for format in &all {
            let outcome = scratch.run(&format!("{command} {places} --to {format}"));
            let advice = format!("{format} is written by `{other_verb}`");
            let is_refused = outcome.status == Some(2) && outcome.stderr.contains(&advice);
            assert_eq!(
                is_refused,
                !offered.contains(format),
                "{command} --to {format}: {outcome:?}"
            );
        }
    }
}
