//! Running every check on both sides, and saying where they differ.
//!
//! The report is written as it is found, and each check's name before it runs. So whatever stops the
//! machine, the text so far holds the results and says where.

use crate::bench::{Answer, Bench, Outcome, Stop};
use crate::checks::{self, CHECKS, Check};
use crate::identity::Identity;
use crate::plan::Plan;
use crate::{Simulated, Subject};
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt::{self, Write};
use pmu_sim::Machine;

/// Firmware can run at any moment, and counters see it. So a check that differs is run so often.
const RUNS: usize = 3;

/// How much a report shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// What differs, and what is measured.
    Differences,
    /// Also each answer that is the same.
    Everything,
}

/// The totals of a report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Answers on which both sides agree.
    pub same: usize,
    /// Answers on which they never did.
    pub different: usize,
    /// Answers on which they did in some runs.
    pub unsteady: usize,
    /// Checks that do not apply to this processor.
    pub skipped: usize,
}

impl Summary {
    /// The totals of both.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            same: self.same + other.same,
            different: self.different + other.different,
            unsteady: self.unsteady + other.unsteady,
            skipped: self.skipped + other.skipped,
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { same, different, unsteady, skipped } = self;
        write!(f, "{same} same, {different} different, {unsteady} unsteady, {skipped} skipped")
    }
}

/// Checks a processor against the simulator, and writes the report.
///
/// It takes over the whole PMU, and leaves it stopped. Where there is none it says why, writes no
/// register, and gives a summary of zeros.
pub fn examine(
    subject: Arc<dyn Subject>,
    detail: Detail,
    out: &mut dyn Write,
) -> Result<Summary, fmt::Error> {
    let identity = Identity::of(&*subject);
    writeln!(out, "{}\n{}", identity.description(), identity.dump())?;
    let machine = identity.machine();
    let plan = match Plan::new(&machine, identity.cpuid) {
        Ok(plan) => plan,
        Err(why) => {
            return writeln!(out, "Nothing was checked: {why}.").map(|()| Summary::default());
        }
    };
    if identity.cpuid.hypervisor {
        writeln!(out, "Below, \"silicon\" is the hypervisor's virtual PMU.")?;
    }
    writeln!(out, "Running at the start: {}\n", checks::running(&*subject, &plan))?;

    let mut examiner = Examiner { subject, plan, detail, out };
    let mut total = examiner.check(&checks::GUESS, &identity.guessed_machine())?;
    for check in CHECKS {
        total = total.plus(examiner.check(check, &machine)?);
    }
    writeln!(examiner.out, "\nSummary: {total}")?;
    Ok(total)
}

struct Examiner<'a> {
    subject: Arc<dyn Subject>,
    plan: Plan,
    detail: Detail,
    out: &'a mut dyn Write,
}

/// What one run of a check gave.
struct Run {
    answers: Vec<Answer>,
    outcome: Outcome,
}

impl Run {
    fn of(check: &Check, subject: Arc<dyn Subject>, plan: &Plan) -> Self {
        let (answers, outcome) = Bench::perform(subject, plan, check.run);
        Self { answers, outcome }
    }

    /// `None` if it stopped before the question.
    fn answer(&self, question: &str) -> Option<&str> {
        let found = self.answers.iter().find(|answer| answer.question == question);
        found.map(|answer| &*answer.text).or(self.outcome.is_ok().then_some("no answer"))
    }

    fn ending(&self) -> &str {
        self.outcome.as_ref().map_or_else(|Stop(why)| why.as_str(), |()| "it runs to its end")
    }

    fn compared(&self) -> impl Iterator<Item = &Answer> {
        self.answers.iter().filter(|answer| !answer.is_measurement)
    }

    fn agrees_with(&self, expected: &Self) -> bool {
        self.outcome.is_ok()
            && expected.compared().all(|it| self.answer(&it.question) == Some(&it.text))
    }
}

impl Examiner<'_> {
    /// The simulator goes first, so that silicon is asked to do nothing that the simulator refuses.
    fn check(&mut self, check: &Check, machine: &Machine) -> Result<Summary, fmt::Error> {
        write!(self.out, "{:<44}", check.name)?;
        let expected = Run::of(check, Arc::new(Simulated::new(machine.clone())), &self.plan);
        if let Err(Stop(why)) = expected.outcome {
            writeln!(self.out, "skipped: {why}")?;
            return Ok(Summary { skipped: 1, ..Summary::default() });
        }
        let on_silicon = || Run::of(check, self.subject.clone(), &self.plan);
        let mut runs = Vec::from([on_silicon()]);
        if !runs[0].agrees_with(&expected) {
            runs.resize_with(RUNS, on_silicon);
        }

        let mut findings =
            Findings { detail: self.detail, text: String::new(), totals: <_>::default() };
        for Answer { question, text, .. } in expected.compared() {
            findings.compare(question, text, runs.iter().filter_map(|run| run.answer(question)));
        }
        if runs.iter().any(|run| run.outcome.is_err()) {
            findings.compare("how the check ends", expected.ending(), runs.iter().map(Run::ending));
        }
        for measured in runs[0].answers.iter().filter(|answer| answer.is_measurement) {
            findings.text += &format!("  measured   {}: {}\n", measured.question, measured.text);
        }
        write!(self.out, "{}\n{}", findings.verdict(), findings.text)?;
        Ok(findings.totals)
    }
}

/// What is said of one check.
struct Findings {
    detail: Detail,
    text: String,
    totals: Summary,
}

impl Findings {
    fn compare<'a>(&mut self, question: &str, expected: &str, runs: impl Iterator<Item = &'a str>) {
        let mut answers: Vec<&str> = runs.collect();
        answers.dedup();
        let (verdict, total) = match answers[..] {
            [] => return,
            [only] if only == expected => {
                if self.detail == Detail::Everything {
                    self.text += &format!("  same       {question}: {expected}\n");
                }
                return self.totals.same += 1;
            }
            _ if answers.contains(&expected) => ("UNSTEADY ", &mut self.totals.unsteady),
            _ => ("DIFFERENT", &mut self.totals.different),
        };
        *total += 1;
        let silicon = answers.join("; then ");
        self.text += &format!("  {verdict}  {question}\n");
        self.text += &format!("    silicon    {silicon}\n    simulator  {expected}\n");
    }

    fn verdict(&self) -> String {
        let Summary { same, different, unsteady, .. } = self.totals;
        let totals = [(same, "same"), (different, "DIFFERENT"), (unsteady, "UNSTEADY")];
        let some = totals.iter().filter(|(total, _)| *total != 0);
        let parts: Vec<String> = some.map(|(total, word)| format!("{total} {word}")).collect();
        if parts.is_empty() { "measured only".into() } else { parts.join(", ") }
    }
}
