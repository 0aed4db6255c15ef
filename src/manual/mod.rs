//! The manual. The package's `docs` folder has the same pages, with their pictures.
//!
//! | To | Read |
//! |---|---|
//! | Put the guard on a live queue | [`adopting`] |
//! | Know what it promises | [`guarantees`] |
//! | Write a handler | [`messages`], [`bodies`], [`batches`], [`idempotency`], [`recipes`], [`testing`] |
//! | Decide what follows a failure | [`classifying`], [`retries`], [`ordering`] |
//! | Run it in production | [`service`], [`monitoring`] |
//! | Deal with dead letters | [`runbook`], [`cli`], [`ui`], [`format`](mod@format) |
//! | Judge it, or work on it | [`speed`], [`comparison`], [`architecture`] |

/// Makes a module of each page under docs/.
///
/// A page links by reference, as `[text][ordering.md]`, and defines its references as paths. In Markdown the first
/// definition wins, so links.md, which comes first, leads them to these modules instead.
macro_rules! pages {
    ($($(#[$attribute:meta])* $name:ident)*) => {$(
        $(#[$attribute])*
        #[doc = include_str!("links.md")]
        #[doc = include_str!(concat!("../../docs/", stringify!($name), ".md"))]
        // rustdoc copies no pictures.
        #[doc = "\n<style>.docblock img { display: none }</style>"]
        pub mod $name {}
    )*};
}

pages! {
    adopting architecture batches bodies classifying cli comparison format guarantees idempotency messages monitoring
    ordering recipes retries runbook service speed testing
    #[cfg(any(feature = "ui", not(doctest)))]
    ui
}

/// The examples, recipes and alert rules that the pages link to.
// Each has a test of its own, and some need crates that this one lacks.
#[cfg(not(doctest))]
pub mod files {
    macro_rules! files {
        ($($name:ident: $language:literal $path:literal,)*) => {$(
            #[doc = concat!("`", $path, "`\n\n````", $language, "\n", include_str!(concat!("../../", $path)), "````")]
            pub mod $name {}
        )*};
    }

    files! {
        alerts: "yaml" "docs/prometheus/alerts.yml",
        batch: "rust" "examples/batch.rs",
        crash: "rust" "examples/crash.rs",
        database: "rust" "docs/recipes/database.rs",
        http: "rust" "docs/recipes/http.rs",
        idempotent: "rust" "examples/idempotent.rs",
        metrics: "rust" "examples/metrics.rs",
        probes: "rust" "examples/probes.rs",
        publish: "rust" "docs/recipes/publish.rs",
        rate_limit: "rust" "docs/recipes/rate_limit.rs",
        rpc: "rust" "docs/recipes/rpc.rs",
        trace: "rust" "docs/recipes/trace.rs",
        wrap: "rust" "examples/wrap.rs",
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../tests/upgrade/examples-0.1.0.md")]
struct Release0_1_0;
