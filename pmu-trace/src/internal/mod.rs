//! What the `pmu` command and the examples in these docs need. None of it is promised: any release
//! may change it.

mod example;

pub use crate::baseline::{
    Baseline, BaselineEntry, BaselineError, Environment, Gate, Measurement, Verdict,
};
pub use crate::description::TIMER_REMARK;
pub use crate::perfetto::PerfettoWriter;
pub use crate::pt::calls::{
    CallFilter, CallPath, CallTimeline, CallTree, Calls, Describer, FunctionNames, Names, Pace,
    Selection, ShownInstructions, Transfers, Trigger,
};
pub use crate::report::{
    Annotated, Annotation, Change, Column, Cost, Counted, FieldChoice, Row, Script, Table, Totals,
    UnknownColumn, View, compare,
};
pub use crate::symbols::Instruction;
pub use crate::symbols::is_panic_caught;
pub use crate::text::{printable, with_commas};
pub use example::example;
