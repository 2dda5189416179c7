//! A decoder of Intel Processor Trace.
