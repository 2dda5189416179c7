//! Intel PT in recordings.
