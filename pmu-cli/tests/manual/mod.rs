//! Every command and snippet of the manual is run.
//!
//! | Block | Is |
//! |---|---|
//! | `sh` | A command on each line. A page's commands run in one shell, and each must succeed |
//! | `console` | The same after `$ `, with lines that must be printed. Numbers may differ, and `...` leaves lines out |
//! | `rust` | Run by `docs/snippets`; in the guide for a unikernel, like `toml`, by `kernels::guide` |
//! | `text` | Not run, and so without commands |
//!
//! `elsewhere.tsv` says what runs the commands that build, install or need a device.

mod elsewhere;
mod pages;
mod running;

pub(crate) use pages::Page;
pub(crate) use running::{Inputs, Step};

use crate::fixture::Fixture;

/// This page boots Linux several times, so `guest::slow` runs it.
pub(crate) const SLOW_PAGE: &str = "docs/guest-recipes.md";

#[test]
#[ignore = "needs qemu-system-x86, gcc, clang, llvm, perf and cpuid"]
fn the_commands_of_every_page_work() {
    let inputs = Inputs::make();
    let failures = pages::all().into_iter().filter(|it| it.name != SLOW_PAGE).filter_map(|page| {
        let mut steps = page.steps();
        steps.retain(|step| !elsewhere::cannot_run_here(&step.command));
        inputs.carry_out(&steps).err()
    });
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn what_cannot_run_here_is_run_by_another_test_or_by_ci() {
    let (mut unrun, mut commands) = (Vec::new(), Vec::new());
    for page in pages::all() {
        for Step { place, command, .. } in page.steps() {
            if elsewhere::cannot_run_here(&command) && !elsewhere::runs_command(&command) {
                unrun.push(format!("{place}: {command}"));
            }
            commands.push(command);
        }
        let is_run = |block: &pages::Block| match block.language.split(',').next().unwrap() {
            "sh" | "console" => true,
            "text" => !block.text.lines().any(|line| line.starts_with("$ ")),
            _ => elsewhere::builds_block(&page.name, block),
        };
        let blocks = page.blocks.iter().filter(|block| !is_run(block));
        unrun.extend(blocks.map(|it| format!("{}: the block of `{}`", it.place, it.language)));
    }
    let stale =
        elsewhere::rows().map(|row| row[0]).filter(|row| !commands.iter().any(|it| it == row));
    let stale: Vec<_> = stale.collect();
    assert!(
        unrun.is_empty() && stale.is_empty(),
        "pmu-cli/tests/manual/elsewhere.tsv has no true row for {unrun:#?}\n\
         and has rows for what is no longer in the manual: {stale:#?}"
    );
}

#[test]
fn a_command_that_fails_or_prints_something_else_is_found_out() {
    let inputs = Inputs(Fixture::new());
    let run = |block: &str| inputs.carry_out(&Page::parse("page", &format!("```{block}")).steps());
    assert_eq!(run("sh\na=1\n# a comment\ntest $a = \\\n 1\n! false"), Ok(()));
    assert_eq!(run("console\n$ printf 'a 12%%\\nb\\nc'\na  3.5%\n...\nc"), Ok(()));
    for wrong in ["sh\nfalse && true", "sh\nfalse | cat", "sh\nfalse; true", "sh\n! true", "sh\n("]
    {
        assert!(run(wrong).unwrap_err().contains("failed"), "{wrong}");
    }
    assert!(run("console\n$ printf 'a\\nb'\nb\na").unwrap_err().contains("did not print `a`"));
    assert!(run("console\n$ echo 0x12\n0x13").is_err());
    assert!(
        elsewhere::cannot_run_here("cat a|sudo tee b") && !elsewhere::runs_command("cargo fly")
    );
}
