//! `-e intel_pt/TERMS/u` and `--filter`, as perf spells them.

use crate::messages::printable;
use crate::values::number;
use anyhow::{Context, Result, anyhow, bail, ensure};
use pmu_core::{TraceConfig, TraceMode};

const NAME: &str = "intel_pt";
const TERMS: &str =
    "tsc, mtc, mtc_period, cyc, cyc_thresh, psb_period, noretcomp, branch, ptw and fup_on_ptw";
const USUAL_MTC_PERIOD: u8 = 3;

/// The trace that was asked for, and what the user calls it.
pub(super) struct Chosen {
    pub(super) name: String,
    pub(super) config: TraceConfig,
}

/// Takes the trace out of the `-e` lists, and returns the lists of the other events.
pub(super) fn take_from(
    lists: &[String],
    filters: &[String],
) -> Result<(Option<Chosen>, Vec<String>)> {
    let (mut chosen, mut others) = (None, Vec::new());
    for list in lists {
        let (traces, rest): (Vec<_>, Vec<_>) = items(list).partition(|item| is_trace(item));
        for text in traces.into_iter().map(str::trim) {
            let name = printable(text);
            let config = parse(text).with_context(|| format!("in `{name}`"))?;
            ensure!(chosen.replace(Chosen { name, config }).is_none(), "{NAME} is given twice");
        }
        others.extend((!rest.is_empty()).then(|| rest.join(",")));
    }
    for filter in filters.iter().flat_map(|filters| filters.split(',')) {
        let chosen = chosen.as_mut().with_context(|| format!("--filter needs -e {NAME}//u"))?;
        let context = || format!("in --filter `{}`", printable(filter.trim()));
        chosen.config = add_filter(chosen.config, filter).with_context(context)?;
    }
    Ok((chosen, others))
}

/// Splits at the commas that are neither between slashes nor in braces.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let (mut in_terms, mut in_group) = (false, false);
    list.split(move |letter| {
        in_terms ^= letter == '/';
        in_group = letter == '{' || in_group && letter != '}';
        letter == ',' && !in_terms && !in_group
    })
}

fn is_trace(item: &str) -> bool {
    item.split(['/', ':']).next().is_some_and(|name| name.trim().eq_ignore_ascii_case(NAME))
}

fn parse(text: &str) -> Result<TraceConfig> {
    let (terms, modifiers) = match text[NAME.len()..].trim_start().strip_prefix('/') {
        Some(rest) => rest.split_once('/').context("the closing `/` is missing")?,
        None => ("", &text[NAME.len()..]),
    };
    let modifiers = modifiers.trim().trim_start_matches(':');
    ensure!(
        matches!(modifiers, "" | "u"),
        "its only modifier is `u`, since Linux's own code is not seen"
    );
    let mut config = TraceConfig::new(TraceMode::Stream).user_only();
    let (mut mtc, mut mtc_period, mut cyc, mut cyc_threshold) = (None, None, None, None);
    let (mut ptwrite, mut ptwrite_ip) = (None, false);
    for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
        let (name, value) = term.split_once('=').unwrap_or((term, "1"));
        let up_to = |most: u8| {
            let fitting =
                number(value).and_then(|it| u8::try_from(it).ok()).filter(|it| *it <= most);
            fitting.with_context(|| format!("{} takes a number from 0 to {most}", printable(name)))
        };
        let flag = || up_to(1).map(|value| value == 1);
        match name.trim().to_ascii_lowercase().as_str() {
            "tsc" => config = config.tsc(flag()?),
            "noretcomp" => config = config.return_compression(!flag()?),
            "branch" => config = config.branches(flag()?),
            "psb_period" => config = config.psb_period(up_to(15)?),
            "mtc" => mtc = Some(flag()?),
            "mtc_period" => mtc_period = Some(up_to(15)?),
            "cyc" => cyc = Some(flag()?),
            "cyc_thresh" => cyc_threshold = Some(up_to(15)?),
            "ptw" => ptwrite = Some(flag()?),
            "fup_on_ptw" => ptwrite_ip = flag()?,
            // It only tells Linux that `branch` is meant as it stands.
            "pt" => _ = flag()?,
            _ => bail!("there is no term `{}`; there are {TERMS}", printable(name)),
        }
    }
    // A setting turns on what it is for, unless that is turned off.
    if mtc.unwrap_or(mtc_period.is_some()) {
        config = config.mtc(mtc_period.unwrap_or(USUAL_MTC_PERIOD));
    }
    if cyc.unwrap_or(cyc_threshold.is_some()) {
        config = config.cyc(cyc_threshold.unwrap_or(0));
    }
    Ok(config.ptwrite_ip(ptwrite_ip).ptwrite(ptwrite.unwrap_or(ptwrite_ip)))
}

fn add_filter(config: TraceConfig, filter: &str) -> Result<TraceConfig> {
    let malformed = || {
        anyhow!(
            "write `filter START/SIZE` or `tracestop START/SIZE`, with the addresses at which the code runs; names of functions and files are not looked up"
        )
    };
    let (kind, range) = filter.trim().split_once(' ').ok_or_else(malformed)?;
    let (start, size) = range.split_once('/').ok_or_else(malformed)?;
    let (start, size) = number(start).zip(number(size)).ok_or_else(malformed)?;
    let last = size.checked_sub(1).and_then(|rest| start.checked_add(rest));
    let addresses = start..=last.context("the range is empty, or reaches past the last address")?;
    match kind {
        "filter" => Ok(config.only_in(addresses)),
        "tracestop" => Ok(config.stop_in(addresses)),
        _ => Err(malformed()),
    }
}
