//! The requests to the management API.

use std::fmt;
use std::time::Duration;

use lapin::uri::AMQPUri;
use reqwest::{Certificate, Client, Method, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::vhost::{Binding, Exchange, Queue, Vhost};
use crate::dlq::{Error, Policy, explain};

/// The most that the API gives at once.
const PAGE_SIZE: u32 = 500;
const TIMEOUT: Duration = Duration::from_secs(60);
const QUEUE_COLUMNS: &str = "name,type,arguments,policy,operator_policy,effective_policy_definition,messages,\
                             messages_ready,consumers";

#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    /// It ends in `/api`, and may have a user and a password, which the client moves into a header.
    url: Url,
    login: Option<(String, String)>,
    vhost: String,
}

#[derive(Deserialize)]
struct Page<T> {
    items: Vec<T>,
    page_count: u32,
}

impl Api {
    pub fn new(url: &str, amqp_url: Option<&str>, ca_pem: Option<&str>) -> Result<Self, Error> {
        // No message quotes a URL, or what a parser says of it, as either may show a part of the password.
        let invalid = |problem: &str| Error::from(crate::Error::Setting(problem.into()));
        let form = "the management API's URL is not of the form http[s]://user:password@host:port, with special \
                    characters percent-encoded";
        let text = url.trim();
        let mut url = Url::parse(text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| invalid(form))?;
        if text.contains('@') && url.username().is_empty() && url.password().is_none() || url.path().contains('@') {
            return Err(invalid(form));
        }
        let root = url.path().trim_end_matches('/').trim_end_matches("/api").to_owned();
        url.set_path(&format!("{root}/api"));
        url.set_fragment(None);

        let amqp = amqp_url.map(|url| url.trim().parse::<AMQPUri>()).transpose();
        let amqp =
            amqp.map_err(|_| invalid("the broker's URI is not of the form amqp[s]://user:password@host:port/vhost"))?;
        let login = match &amqp {
            _ if url.password().is_some() => None,
            Some(amqp) if amqp.scheme == lapin::uri::AMQPScheme::AMQPS && url.scheme() == "http" => {
                return Err(invalid(
                    "the password of an amqps:// URI is not sent over http://; use https://, or give the management API's URL a user and password",
                ));
            }
            Some(amqp) if url.username().is_empty() => {
                Some((amqp.authority.userinfo.username.clone(), amqp.authority.userinfo.password.clone()))
            }
            _ => return Err(invalid("the management API's URL needs a user and a password")),
        };

        #[allow(deprecated, reason = "`amqps://` uses it too, and the other provider needs more to build")]
        let _installed_already = rustls::crypto::ring::default_provider().install_default();
        let bad_file = |_| invalid("the certificate authorities are not in PEM");
        let authorities = Certificate::from_pem_bundle(ca_pem.unwrap_or_default().as_bytes()).map_err(bad_file)?;
        // As with AMQP, the password goes to the host that was named, and to no other.
        let builder = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).timeout(TIMEOUT);
        // Plain HTTP must work on a machine that has no authorities, so it loads none.
        let builder =
            if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder.tls_certs_merge(authorities) };
        let client = builder.build().map_err(|error| invalid(&format!("cannot set up TLS: {}", explain(&error))))?;
        Ok(Self { client, url, login, vhost: amqp.map_or("/".into(), |amqp| amqp.vhost) })
    }

    /// All of the vhost.
    pub async fn vhost(&self) -> Result<Vhost, Error> {
        let (queues, exchanges, bindings, mut vhost) = futures_util::try_join!(
            // The totals count where the broker keeps no statistics.
            self.pages::<Queue>("queues", format!("enable_queue_totals=true&columns={QUEUE_COLUMNS}")),
            self.list::<Vec<Exchange>>("exchanges", "disable_stats=true&columns=name,type,internal,arguments"),
            self.list::<Vec<Binding>>("bindings", "columns=source,destination,destination_type,routing_key"),
            self.policies(),
        )?;
        vhost.add(queues, exchanges, bindings);
        Ok(vhost)
    }

    /// The policies, and one queue with its bindings.
    pub async fn around(&self, queue: &str) -> Result<Vhost, Error> {
        let (path, of_bindings) = (["queues", &self.vhost, queue], ["queues", &self.vhost, queue, "bindings"]);
        let columns = format!("columns={QUEUE_COLUMNS}");
        let (found, bindings, mut vhost) = futures_util::try_join!(
            self.get::<Queue>(&path, &columns),
            self.get::<Vec<Binding>>(&of_bindings, ""),
            self.policies(),
        )?;
        vhost.add(found.into_iter().collect(), Vec::new(), bindings.unwrap_or_default());
        self.refresh(&mut vhost, queue).await?;
        Ok(vhost)
    }

    /// Asks which policy a queue has now. The statistics tell that late, and not at all for a new queue.
    pub async fn refresh(&self, vhost: &mut Vhost, name: &str) -> Result<(), Error> {
        let Some(queue) = vhost.queues.get_mut(name) else { return Ok(()) };
        let query = format!("disable_stats=true&enable_queue_totals=true&columns={QUEUE_COLUMNS}");
        if let Some(now) = self.get::<Queue>(&["queues", &self.vhost, name], &query).await? {
            queue.update(now);
        }
        Ok(())
    }

    pub async fn set_policy(&self, policy: &Policy) -> Result<(), Error> {
        let Policy { name, pattern, priority, definition, apply_to, .. } = policy;
        let body = json!({ "pattern": pattern, "priority": priority, "definition": definition, "apply-to": apply_to });
        self.send(Method::PUT, &["policies", &self.vhost, name], "", Some(body))
            .await?
            .ok_or_else(|| self.no_vhost())
            .map(drop)
    }

    pub async fn bind(&self, exchange: &str, queue: &str, key: &str) -> Result<(), Error> {
        let path = ["bindings", &self.vhost, "e", exchange, "q", queue];
        let sent = self.send(Method::POST, &path, "", Some(json!({ "routing_key": key }))).await?;
        sent.ok_or_else(|| Error::NoQueue(queue.into())).map(drop)
    }

    async fn policies(&self) -> Result<Vhost, Error> {
        let (policies, operator_policies, overview) = futures_util::try_join!(
            self.list("policies", ""),
            self.list("operator-policies", ""),
            self.get::<Value>(&["overview"], "disable_stats=true&columns=rabbitmq_version"),
        )?;
        let version = overview.as_ref().and_then(|overview| overview["rabbitmq_version"].as_str());
        Ok(Vhost::new(policies, operator_policies, version.unwrap_or_default()))
    }

    async fn pages<T: DeserializeOwned>(&self, what: &str, query: String) -> Result<Vec<T>, Error> {
        let page = |number: u32| {
            let query = format!("{query}&sort=name&page_size={PAGE_SIZE}&page={number}");
            async move { self.list::<Page<T>>(what, &query).await }
        };
        let mut first = page(1).await?;
        for number in 2..=first.page_count {
            first.items.extend(page(number).await?.items);
        }
        Ok(first.items)
    }

    async fn list<T: DeserializeOwned>(&self, what: &str, query: &str) -> Result<T, Error> {
        self.get(&[what, &self.vhost], query).await?.ok_or_else(|| self.no_vhost())
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &str) -> Result<Option<T>, Error> {
        let Some(body) = self.send(Method::GET, path, query, None).await? else { return Ok(None) };
        serde_json::from_slice(&body).map_err(|error| self.failed(&format!("its answer is not RabbitMQ's: {error}")))
    }

    /// The body of the answer, or `None` if there is no such thing.
    async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: Option<Value>,
    ) -> Result<Option<bytes::Bytes>, Error> {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("it is an HTTP URL").extend(path);
        url.set_query(Some(query));
        let mut request = self.client.request(method, url);
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(body) = &body {
            request = request.json(body);
        }
        let lost = |error: reqwest::Error| self.failed(&explain(&error.without_url()));
        let response = request.send().await.map_err(lost)?;
        let (status, answer) = (response.status(), response.bytes().await.map_err(lost)?);
        let reason = serde_json::from_slice::<Value>(&answer).ok();
        let reason = reason.as_ref().and_then(|answer| answer["reason"].as_str()).unwrap_or("no reason given");
        let tag = if body.is_some() { "policymaker" } else { "monitoring" };
        match status {
            _ if status.is_success() => Ok(Some(answer)),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.failed(&format!(
                "it refused the user ({reason}); check the password, and that the user has the tag `{tag}` and a \
                 permission in the vhost {:?}",
                self.vhost
            ))),
            _ => Err(self.failed(&format!("it answered {status}: {reason}"))),
        }
    }

    fn no_vhost(&self) -> Error {
        let advice = "check the URL's path, and that the user has a permission in that vhost, even `^$`";
        self.failed(&format!("it shows no vhost {:?}; {advice}", self.vhost))
    }

    fn failed(&self, problem: &str) -> Error {
        Error::Management { api: self.url.origin().ascii_serialization(), problem: problem.into() }
    }
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, vhost {:?}", self.url.origin().ascii_serialization(), self.vhost)
    }
}
