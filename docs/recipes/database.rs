//! Classifies sqlx's errors.

use lapin_poison_guard::{Class, Rules};
use sqlx::Error;
use sqlx::error::ErrorKind::{CheckViolation, NotNullViolation, UniqueViolation};

/// A missing row or foreign key stays unknown, and so is retried: another message may be about to create it.
pub fn rules() -> Rules {
    let is_refused = |error: &Error| {
        let kind = error.as_database_error().map(|error| error.kind());
        matches!(kind, Some(CheckViolation | NotNullViolation | UniqueViolation))
    };
    let is_outage = |error: &Error| matches!(error, Error::Io(_) | Error::PoolTimedOut | Error::PoolClosed);
    Rules::new().when(is_refused, Class::NonRetryable).when(is_outage, Class::Transient)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lapin_poison_guard::Classifier;
    use sqlx::sqlite::SqlitePoolOptions;

    use super::*;

    fn class<T: std::fmt::Debug>(result: sqlx::Result<T>) -> Class {
        rules().classify(&*anyhow::Error::from(result.unwrap_err()).context("saving the order"))
    }

    #[tokio::test]
    async fn a_refused_row_is_non_retryable_a_missing_parent_unknown_and_a_busy_pool_transient() {
        let options = SqlitePoolOptions::new().max_connections(1).acquire_timeout(Duration::from_secs(3));
        let pool = options.connect("sqlite::memory:").await.unwrap();
        let mut connection = pool.acquire().await.unwrap();
        let mut run = async |sql: &'static str| sqlx::raw_sql(sql).execute(&mut *connection).await;
        run("CREATE TABLE t (id INT NOT NULL UNIQUE CHECK (id > 0), parent INT REFERENCES t (id))").await.unwrap();
        run("INSERT INTO t VALUES (1, NULL)").await.unwrap();

        assert_eq!(class(run("INSERT INTO t VALUES (1, NULL)").await), Class::NonRetryable);
        assert_eq!(class(run("INSERT INTO t VALUES (0, NULL)").await), Class::NonRetryable);
        assert_eq!(class(run("INSERT INTO t VALUES (NULL, NULL)").await), Class::NonRetryable);
        assert_eq!(class(run("INSERT INTO t VALUES (2, 9)").await), Class::Unknown);
        assert_eq!(class(pool.acquire().await), Class::Transient);
    }
}
