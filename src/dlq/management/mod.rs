//! What RabbitMQ's management API shows and AMQP does not: all queues, their policies and their bindings.

mod api;
mod guards;
mod hazard;
mod protect;
mod report;
mod vhost;

pub use protect::Protection;

use super::kind::Kind;
use super::{Error, Finding, Layout, Overview, names};
use api::Api;
use vhost::Vhost;

/// The management API of one vhost.
///
/// To read, its user needs the tag `monitoring` and any permission in the vhost, even `^$`. Counts are as old as the
/// broker's statistics, 5 seconds by default.
///
/// ```
/// use lapin_poison_guard::dlq::{Error, Health, Management};
///
/// async fn in_trouble() -> Result<usize, Error> {
///     let management = Management::new("https://rabbit:15671", Some("amqps://app:secret@rabbit/shop"), None)?;
///     Ok(management.overview().await?.iter().filter(|row| row.health != Health::Ok).count())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Management(Api);

impl Management {
    /// The API at `url`, such as `https://user:password@host:15671`. Nothing is sent yet.
    ///
    /// `amqp_url` gives the vhost, which is otherwise `/`, and the user if `url` has none. `ca_pem` has certificate
    /// authorities to trust beside the system's.
    pub fn new(url: &str, amqp_url: Option<&str>, ca_pem: Option<&str>) -> Result<Self, Error> {
        Api::new(url, amqp_url, ca_pem).map(Self)
    }

    /// Each guarded queue and each DLQ of the vhost, worst first. It takes no look.
    pub async fn overview(&self) -> Result<Vec<Overview>, Error> {
        Ok(report::overview(self.0.vhost().await?))
    }

    /// Judges a guard's queues, exchanges, bindings and policies. `queue` is its work queue, or any other of its queues.
    ///
    /// The guard's settings are read from the broker, and `adjust` may correct them. More than `max_dead` messages in
    /// the DLQ is a warning.
    pub async fn check(
        &self,
        queue: &str,
        adjust: impl FnOnce(Layout) -> Layout,
        max_dead: u32,
    ) -> Result<Vec<Finding>, Error> {
        let (vhost, subject) = self.find(queue, adjust).await?;
        Ok(report::check(&vhost, &subject, max_dead))
    }

    /// What would mend the findings of [`check`](Self::check). It changes nothing.
    pub async fn protection(&self, queue: &str, adjust: impl FnOnce(Layout) -> Layout) -> Result<Protection, Error> {
        let (vhost, subject) = self.find(queue, adjust).await?;
        if !vhost.queues.contains_key(subject.name()) {
            return Err(Error::NoQueue(subject.name().into()));
        }
        Ok(protect::plan(&vhost, &subject))
    }

    /// Sets the policies and adds the bindings. That takes the tag `policymaker`.
    pub async fn protect(&self, protection: &Protection) -> Result<(), Error> {
        for policy in &protection.policies {
            self.0.set_policy(policy).await?;
        }
        for [exchange, queue, key] in &protection.bindings {
            self.0.bind(exchange, queue, key).await?;
        }
        Ok(())
    }

    /// What a look does to `queue`, or `None` if the API cannot tell yet.
    pub(super) async fn judge_look(&self, queue: &str) -> Result<Option<Result<Kind, String>>, Error> {
        let vhost = self.0.around(queue).await?;
        let Some(found) = vhost.queues.get(queue) else { return Ok(None) };
        let guards = vhost.bindings().filter(|binding| binding.routing_key == queue);
        if let Some(prefix) = guards.filter_map(|binding| names::prefix_of_exchange(&binding.source)).next() {
            return Err(Error::NotDeadLetters { queue: queue.into(), dlq: names::dlq(prefix) });
        }
        let settings = vhost.settings(found);
        Ok(match hazard::of_a_look(&settings) {
            Some(harm) => Some(Err(harm)),
            None => (settings.are_known() && found.kind != "stream").then_some(Ok(Kind::Unlimited)),
        })
    }

    async fn find(
        &self,
        queue: &str,
        adjust: impl FnOnce(Layout) -> Layout,
    ) -> Result<(Vhost, guards::Subject), Error> {
        let mut vhost = self.0.vhost().await?;
        let subject = guards::Subject::named(&vhost, queue, adjust)?;
        if let guards::Subject::Guard(layout) = &subject {
            report::add_missing_bindings(&mut vhost, layout);
        }
        for (name, _) in subject.queues(&vhost) {
            self.0.refresh(&mut vhost, &name).await?;
        }
        Ok((vhost, subject))
    }
}
