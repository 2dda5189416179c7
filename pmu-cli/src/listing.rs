//! Holds the command to `api/pmu-cli.txt`, so that no promised flag changes unseen.

use crate::Command;
use clap::{Arg, ArgAction, CommandFactory};
use std::fs;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../api/pmu-cli.txt");

#[test]
fn the_subcommands_flags_and_defaults_are_those_of_the_listing() {
    let mut command = Command::command();
    command.build();
    let found = list("pmu", &command);
    if std::env::var_os("PMU_BLESS").is_some_and(|it| it == "1") {
        fs::write(FILE, &found).unwrap();
    }
    let listed = fs::read_to_string(FILE).unwrap();
    let only_in = |one: &str, other: &str| -> Vec<String> {
        one.lines().filter(|line| !other.lines().any(|it| it == *line)).map(Into::into).collect()
    };
    let (gone, new) = (only_in(&listed, &found), only_in(&found, &listed));
    assert!(
        gone.is_empty() && new.is_empty(),
        "gone: {gone:#?}\nnew: {new:#?}\nIf that breaks no user, run this test with PMU_BLESS=1."
    );
}

/// A line for the command and for each of its arguments, and then those of its subcommands.
fn list(name: &str, command: &clap::Command) -> String {
    let mut lines: Vec<_> = command
        .get_arguments()
        .map(|argument| format!("{name} {}\n", describe(command, argument)))
        .collect();
    lines.sort();
    let below = command.get_subcommands().filter(|it| it.get_name() != "help");
    let below = below.map(|it| list(&format!("{name} {}", it.get_name()), it));
    [format!("{name}\n")].into_iter().chain(lines).chain(below).collect()
}

fn describe(command: &clap::Command, argument: &Arg) -> String {
    let mut facts = vec![argument.to_string()];
    let mut add = |what: &str, words: Vec<String>| {
        facts.extend((!words.is_empty()).then(|| format!("{what} {}", words.join(", "))));
    };
    let short = if argument.get_long().is_some() { argument.get_short() } else { None };
    let aliases = argument.get_all_aliases().into_iter().flatten().map(|it| format!("--{it}"));
    add("also", short.map(|it| format!("-{it}")).into_iter().chain(aliases).collect());
    if argument.get_action().takes_values() {
        add(
            "values",
            argument.get_possible_values().iter().map(|it| it.get_name().into()).collect(),
        );
        let defaults = argument.get_default_values().iter().map(|it| it.display().to_string());
        add("default", defaults.chain(default_in_help(argument)).collect());
    }
    add("variable", argument.get_env().map(|it| it.display().to_string()).into_iter().collect());
    add(
        "not with",
        command.get_arg_conflicts_with(argument).into_iter().map(Arg::to_string).collect(),
    );
    let traits = [
        (argument.is_required_set(), "required"),
        (matches!(argument.get_action(), ArgAction::Append | ArgAction::Count), "repeatable"),
        (argument.is_last_set(), "after --"),
        (argument.is_hide_set(), "hidden"),
    ];
    facts.extend(traits.into_iter().filter(|it| it.0).map(|it| it.1.into()));
    facts.join("; ")
}

/// A default that depends on other things is only told in words.
fn default_in_help(argument: &Arg) -> Option<String> {
    let help = argument.get_help()?.to_string();
    Some(help.split_once("[default: ")?.1.strip_suffix(']')?.into())
}
