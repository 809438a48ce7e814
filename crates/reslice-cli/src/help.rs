//! What each command's help offers: the flags that `-h` shows, and the formats of `--to`.

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Arg, Command, CommandFactory};

use crate::cli::Cli;

/// The command line, as it is parsed and as help, completions and man pages show it.
pub(crate) fn command() -> Command {
    let root = Cli::command();
    let global_flags: Vec<Arg> = root.get_arguments().cloned().collect();
    arrange(root, &global_flags)
}

/// The ids of the flags that `-h` shows for a command, in their order. `--help` has them first, and then all others.
#[rustfmt::skip]
fn common_flags(command: &str) -> &'static [&'static str] {
    match command {
        "inspect" => &["step", "state", "include", "full", "json"],
        "convert" => &["dtype", "to", "step", "state", "merge_lora", "base", "assets", "max_shard_size", "force"],
        "reshard" => &["world_size", "zero_stage", "tp", "pp", "like", "to", "step", "strategy", "to_strategy", "force"],
        "average" => &["output", "last", "weights", "dtype", "to", "assets", "plan", "force"],
        "plan" => &["explain", "world_size", "tp", "pp", "like", "dtype", "to", "json"],
        "latest" => &["print", "all", "finite", "require", "json"],
        "verify" => &["step", "state", "strategy", "json"],
        "diff" => &["atol", "rtol", "top", "step", "step_b", "dtype", "state", "include", "json"],
        "stats" => &["first_bad", "step", "state", "include", "full", "json"],
        "watch" => &["every", "once", "dtype", "to", "merge_lora", "assets", "force"],
        "prune" => &["keep_last", "keep_every", "keep_best", "strip_optimizer", "yes", "json"],
        "zero-to-fp32" => &["safe_serialization", "max_shard_size", "tag", "exclude_frozen_parameters", "input", "output"],
        "models" | "show" => &["json"],
        "merge" => &["force"],
        "make" => &["rules", "tp", "pp", "dp", "force"],
        _ => &[],
    }
}

fn arrange(command: Command, global_flags: &[Arg]) -> Command {
    let common = common_flags(command.get_name());
    let mut command = offer_own_formats(command).mut_args(|argument| {
        if argument.is_positional() {
            return argument;
        }
        let place = common.len() + argument.get_display_order();
        argument.hide_short_help(true).display_order(place)
    });
    for (place, &id) in common.iter().enumerate() {
        // A command's own copy of a global flag takes the place of the one that it would inherit.
        if let Some(global) = global_flags.iter().find(|flag| flag.get_id() == id) {
            command = command.arg(global.clone());
        }
        command = command.mut_arg(id, |flag| {
            flag.hide_short_help(false)
                .help_heading(None)
                .display_order(place)
        });
    }
    command.mut_subcommands(|inner| arrange(inner, global_flags))
}

/// The other verb's formats are hidden but still parsed, so that the error can say which command writes them.
fn offer_own_formats(command: Command) -> Command {
    let offered = match command.get_name() {
        "convert" | "average" | "watch" => reslice::convert_formats(),
        "reshard" => reslice::reshard_formats(),
        _ => return command,
    };
    let formats = reslice::formats()
        .into_iter()
        .map(|name| PossibleValue::new(name).hide(!offered.contains(&name)));
    let parser = PossibleValuesParser::new(formats);
    command.mut_arg("to", |flag| flag.value_parser(parser))
}
