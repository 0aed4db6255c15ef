//! Compiles and runs the Rust blocks of the README and of the pages under docs/.

#[doc = include_str!("../docs/classifying.md")]
struct Classifying;

#[doc = include_str!("../docs/idempotency.md")]
struct Idempotency;

#[doc = include_str!("../docs/monitoring.md")]
struct Monitoring;

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/adopting.md")]
struct Adopting;

#[doc = include_str!("../docs/ordering.md")]
struct Ordering;

#[doc = include_str!("../docs/retries.md")]
struct Retries;

#[doc = include_str!("../docs/testing.md")]
struct Testing;

#[cfg(feature = "ui")]
#[doc = include_str!("../docs/ui.md")]
struct Ui;
