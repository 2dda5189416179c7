//! `-e intel_pt/TERMS/u` and `--filter`, as perf spells them.

use crate::error::OptionError;
use pmu_core::{TraceConfig, TraceMode};

const NAME: &str = "intel_pt";
const TERMS: &str =
    "tsc, mtc, mtc_period, cyc, cyc_thresh, psb_period, noretcomp, branch, ptw and fup_on_ptw";
const USUAL_MTC_PERIOD: u8 = 3;

/// An `intel_pt` event: a stream of the trace of user code.
#[derive(Debug)]
pub struct TraceEvent {
    /// The event as it was written.
    pub name: String,
    /// What its terms and the filters ask for.
    pub config: TraceConfig,
}

/// Takes the `intel_pt` event out of the `-e` lists, and applies the values of `--filter` to it. It also
/// returns the lists of the other events.
pub fn take_trace_event(
    lists: &[String],
    filters: &[String],
) -> Result<(Option<TraceEvent>, Vec<String>), OptionError> {
    let (mut event, mut others) = (None, Vec::new());
    for list in lists {
        let (traces, rest): (Vec<_>, Vec<_>) = items(list).partition(|item| is_trace(item));
        for name in traces.into_iter().map(str::trim) {
            let config = parse(name).map_err(|why| OptionError(format!("in `{name}`: {why}")))?;
            if event.replace(TraceEvent { name: name.into(), config }).is_some() {
                return Err(OptionError(format!("{NAME} is given twice")));
            }
        }
        if !rest.is_empty() {
            others.push(rest.join(","));
        }
    }
    for filter in filters.iter().flat_map(|filters| filters.split(',')).map(str::trim) {
        let Some(TraceEvent { config, .. }) = &mut event else {
            return Err(OptionError(format!("--filter needs -e {NAME}//u")));
        };
        *config = add_filter(*config, filter)
            .map_err(|why| OptionError(format!("in --filter `{filter}`: {why}")))?;
    }
    Ok((event, others))
}

/// Decimal, or hexadecimal after `0x`, where underscores may group the digits.
fn number(text: &str) -> Option<u64> {
    let text = text.trim();
    match crate::text::hex_digits(text) {
        Some(digits) => u64::from_str_radix(&digits.replace('_', ""), 16).ok(),
        None => text.parse().ok(),
    }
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

fn parse(text: &str) -> Result<TraceConfig, String> {
    let (terms, modifiers) = match text[NAME.len()..].trim_start().strip_prefix('/') {
        Some(rest) => rest.split_once('/').ok_or("the closing `/` is missing")?,
        None => ("", &text[NAME.len()..]),
    };
    let modifiers = modifiers.trim().trim_start_matches(':');
    if !matches!(modifiers, "" | "u") {
        return Err("its only modifier is `u`, since Linux's own code is not seen".into());
    }
    let mut config = TraceConfig::new(TraceMode::Stream).user_only();
    let (mut mtc, mut mtc_period, mut cyc, mut cyc_threshold) = (None, None, None, None);
    let (mut ptwrite, mut ptwrite_ip) = (None, false);
    for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
        let (name, value) = term.split_once('=').unwrap_or((term, "1"));
        let up_to = |most: u8| {
            let fitting =
                number(value).and_then(|it| u8::try_from(it).ok()).filter(|it| *it <= most);
            fitting.ok_or_else(|| format!("{name} takes a number from 0 to {most}"))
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
            // This term only tells Linux not to override `branch`, which nothing here does.
            "pt" => _ = flag()?,
            _ => return Err(format!("there is no term `{name}`; there are {TERMS}")),
        }
    }
    // A period or a threshold enables its packets, unless another term disables them.
    if mtc.unwrap_or(mtc_period.is_some()) {
        config = config.mtc(mtc_period.unwrap_or(USUAL_MTC_PERIOD));
    }
    if cyc.unwrap_or(cyc_threshold.is_some()) {
        config = config.cyc(cyc_threshold.unwrap_or(0));
    }
    Ok(config.ptwrite_ip(ptwrite_ip).ptwrite(ptwrite.unwrap_or(ptwrite_ip)))
}

fn add_filter(config: TraceConfig, filter: &str) -> Result<TraceConfig, &'static str> {
    const MALFORMED: &str = "write `filter START/SIZE` or `tracestop START/SIZE`, with the addresses \
                             at which the code runs; names of functions and files are not looked up";
    let (kind, range) = filter.split_once(' ').ok_or(MALFORMED)?;
    let (start, size) = range.split_once('/').ok_or(MALFORMED)?;
    let (start, size) = number(start).zip(number(size)).ok_or(MALFORMED)?;
    let last = size.checked_sub(1).and_then(|rest| start.checked_add(rest));
    let addresses = start..=last.ok_or("the range is empty, or reaches past the last address")?;
    match kind {
        "filter" => Ok(config.only_in(addresses)),
        "tracestop" => Ok(config.stop_in(addresses)),
        _ => Err(MALFORMED),
    }
}
