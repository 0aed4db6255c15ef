//! The name and the words that a failure gets.

use std::error::Error;
use std::{fmt, io};

use anyhow::{Context, anyhow};
use lapin_poison_guard::ResultExt;

use crate::{AppError, failing, last_attempt, refused};

macro_rules! assert_names {
    ($($error:expr => $name:expr,)*) => {
        $(assert_eq!(last_attempt(failing(|| $error)).await.failure.name, $name, "{}", stringify!($error));)*
    };
}

#[tokio::test]
async fn the_exception_class_goes_down_to_the_variant_under_any_wrapper() {
    assert_names! {
        AppError::OutOfStock(7) => "AppError::OutOfStock",
        AppError::NoCustomer { id: 7 } => "AppError::NoCustomer",
        AppError::Closed => "AppError::Closed",
        AppError::Database(refused()) => "AppError::Database",
        Err::<(), _>(AppError::Closed).transient().unwrap_err() => "AppError::Closed",
        anyhow!(Err::<(), _>(AppError::Closed).transient().unwrap_err()).context("order 7") => "AppError::Closed",
        anyhow!(AppError::OutOfStock(7)).context("Order 7") => "OutOfStock",
        eyre::eyre!(AppError::OutOfStock(7)).wrap_err("Order 7") => "OutOfStock",
        Box::<dyn Error + Send + Sync>::from(AppError::Closed) => "Closed",
        "x".parse::<u8>().unwrap_err() => "ParseIntError",
        anyhow!("x".parse::<u8>().unwrap_err()) => "ParseIntError",
        anyhow!(refused()).context("order 7") => "io::ConnectionRefused",
        anyhow!(serde_json::from_str::<u8>("{").unwrap_err()) => "serde_json::Data",
    }
}

#[tokio::test]
async fn the_exception_class_has_no_value_in_it() {
    assert_names! {
        anyhow!("Order7") => "Error",
        anyhow!("Order {} failed", 7).context("Customer(9)") => "Error::order_failed",
        None::<()>.context("Order 7 is missing").unwrap_err() => "Error::order_is_missing",
        None::<()>.context("SKU1234").unwrap_err() => "Error",
        eyre::eyre!("Order7") => "Error",
        Box::<dyn Error + Send + Sync>::from("Order7") => "Error",
        io::Error::other("Order7") => "io::Other",
    }
}

#[tokio::test]
async fn the_reason_is_the_error_and_its_sources_each_said_once() {
    let marked = || Err::<(), _>(AppError::Database(io::Error::other("disk full"))).transient().unwrap_err();
    let last = last_attempt(failing(|| anyhow!(refused()).context("saving"))).await;
    assert_eq!(last.failure.reason, "saving: connection refused");
    assert_eq!(last_attempt(failing(marked)).await.failure.reason, "the database failed: disk full");
}

#[tokio::test]
async fn an_error_with_endless_text_that_is_its_own_source_is_still_described() {
    #[derive(Debug)]
    struct Endless;
    impl fmt::Display for Endless {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            loop {
                f.write_str("語")?;
            }
        }
    }
    impl Error for Endless {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(self)
        }
    }
    assert_eq!(last_attempt(failing(|| Endless)).await.failure.reason, "語".repeat(499) + "…");
}
