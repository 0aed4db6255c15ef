//! Where to connect, and how.

mod pool;

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::AMQPUri;
use lapin::{ConnectionProperties, ErrorKind};

use crate::Error;
use crate::broker::{ACCESS_REFUSED, Connection, NOT_ALLOWED, reply_code};
use crate::process::{Process, ThisProcess};
use pool::Pool;

/// A node that accepts the socket and then says nothing must not hold up the next one.
const DIAL_TIMEOUT: Duration = Duration::from_secs(15);

/// Takes the place of the network and of this process.
pub(crate) trait Fake: Process {
    fn dial(self: Arc<Self>) -> BoxFuture<'static, lapin::Result<Arc<dyn Connection>>>;
}

/// A broker to connect to: its nodes, TLS settings and connection properties.
///
/// A URI converts into one, and so does a reference to a [`FakeBroker`](crate::testing::FakeBroker).
///
/// ```
/// use lapin_poison_guard::{Endpoint, lapin::ConnectionProperties};
///
/// let cluster = Endpoint::new("amqp://app:secret@rabbit-1/shop")
///     .node("amqp://app:secret@rabbit-2/shop")
///     .properties(ConnectionProperties::default().with_connection_name("billing".into()));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Endpoint {
    nodes: Vec<String>,
    tls: OwnedTLSConfig,
    properties: Option<ConnectionProperties>,
    /// The most guards on one connection, and the connections for consuming and for publishing.
    shared: Option<(usize, Arc<[Pool; 2]>)>,
    fake: Option<Arc<dyn Fake>>,
}

impl Endpoint {
    /// The broker at an `amqp://` URI, or at an `amqps://` one if one of this crate's TLS features is on.
    pub fn new(uri: impl Into<String>) -> Self {
        Self::default().node(uri)
    }

    /// Adds a node of the same cluster. Nodes are tried in order.
    pub fn node(mut self, uri: impl Into<String>) -> Self {
        self.nodes.push(uri.into());
        self
    }

    /// Sets a private certificate authority, or a client certificate.
    pub fn tls(mut self, config: OwnedTLSConfig) -> Self {
        self.tls = config;
        self
    }

    /// Sets the connection's name, authentication and the like. Leave auto-recovery off: the guard reconnects.
    ///
    /// Without this, a connection has a name such as `poison-guard orders consumer on billing-1`.
    pub fn properties(mut self, properties: ConnectionProperties) -> Self {
        self.properties = Some(properties);
        self
    }

    /// Lets up to this many guards share each pair of connections, if they are given this endpoint or its clones.
    ///
    /// By default each guard has a pair of its own. See [many queues](crate::manual::service#many-queues).
    pub fn guards_per_connection(mut self, guards: usize) -> Self {
        self.shared = Some((guards, Arc::default()));
        self
    }

    pub(crate) fn fake(fake: Arc<dyn Fake>) -> Self {
        Self { fake: Some(fake), ..Self::default() }
    }

    pub(crate) fn process(&self) -> Arc<dyn Process> {
        self.fake.clone().map_or(Arc::new(ThisProcess), |fake| fake)
    }

    /// Connects for an operator.
    pub(crate) async fn connect(&self) -> Result<Arc<dyn Connection>, Error> {
        self.connect_as(format!("poison-guard operator on {}", gethostname::gethostname().display())).await
    }

    /// The connections for consuming and for publishing, for the guard of `queue`.
    pub(crate) async fn connect_guard(&self, queue: &str, host: &str) -> Result<[Arc<dyn Connection>; 2], Error> {
        let connect = async |index: usize, role| match &self.shared {
            None => self.connect_as(format!("poison-guard {queue} {role} on {host}")).await,
            Some((0, _)) => Err(Error::Setting("`guards_per_connection` is 0; use at least 1".into())),
            Some((limit, pools)) => {
                pools[index].share(*limit, self.connect_as(format!("poison-guard shared {role} on {host}"))).await
            }
        };
        Ok(tokio::try_join!(connect(0, "consumer"), connect(1, "publisher"))?.into())
    }

    /// Connects to the first node that answers. `name` is for the management UI.
    async fn connect_as(&self, name: String) -> Result<Arc<dyn Connection>, Error> {
        if let Some(fake) = self.fake.clone() {
            return fake.dial().await.map_err(|source| failed("the fake broker".into(), source));
        }
        let named = || ConnectionProperties::default().with_connection_name(name.into());
        let properties = self.properties.clone().unwrap_or_else(named);
        let mut last = Error::Setting("the endpoint has no URI".into());
        for uri in self.uris()? {
            let broker = describe(&uri);
            let dial = crate::repair::dial(uri, properties.clone(), self.tls.clone());
            let timed_out = |_| Err(io::Error::from(io::ErrorKind::TimedOut).into());
            match tokio::time::timeout(DIAL_TIMEOUT, dial).await.unwrap_or_else(timed_out) {
                Ok(connection) => return Ok(Arc::new(connection)),
                // The other nodes share this one's users and vhosts.
                Err(source) if matches!(reply_code(&source), Some(ACCESS_REFUSED | NOT_ALLOWED)) => {
                    return Err(failed(broker, source));
                }
                Err(source) => last = failed(broker, source),
            }
        }
        Err(last)
    }

    /// Puts the first node last. It may accept connections and still be of no use.
    pub(crate) fn rotate(&mut self) {
        let first = self.nodes.len().min(1);
        self.nodes.rotate_left(first);
    }

    /// The user that the first node is reached as.
    pub(crate) fn user(&self) -> Option<String> {
        Some(self.uris().ok()?.into_iter().next()?.authority.userinfo.username)
    }

    fn uris(&self) -> Result<Vec<AMQPUri>, Error> {
        // The parser's own message is left out, as it may quote a part of the password.
        let invalid = |_| {
            let form = "amqp[s]://user:password@host:port/vhost, with special characters percent-encoded";
            Error::Setting(format!("the broker's URI is not of the form {form}"))
        };
        self.nodes.iter().map(|uri| uri.trim().parse().map_err(invalid)).collect()
    }
}

fn describe(uri: &AMQPUri) -> String {
    let to = &uri.authority;
    format!("{}:{} (user {:?}, vhost {:?})", to.host, to.port, to.userinfo.username, uri.vhost)
}

fn failed(broker: String, source: lapin::Error) -> Error {
    let advice = match (reply_code(&source), source.kind()) {
        (Some(ACCESS_REFUSED), _) => "check the user name and password",
        (Some(NOT_ALLOWED), _) => {
            "check that the vhost exists (the default is `/%2f`, not a final `/`) and that the user may use it"
        }
        (_, ErrorKind::IOError(error)) if error.kind() == io::ErrorKind::Unsupported => {
            "`amqps://` needs TLS features of lapin-poison-guard, such as `rustls--ring` with `rustls-native-certs`"
        }
        (_, ErrorKind::ParsingError(_)) => "the reply is not AMQP; check the port, and whether it needs `amqps://`",
        _ => "check that the broker is running, and the host, port and TLS settings",
    };
    Error::Connect { broker, advice, source }
}

impl<S: AsRef<str> + ?Sized> From<&S> for Endpoint {
    fn from(uri: &S) -> Self {
        Self::new(uri.as_ref())
    }
}

impl From<&Endpoint> for Endpoint {
    fn from(endpoint: &Endpoint) -> Self {
        endpoint.clone()
    }
}

impl From<String> for Endpoint {
    fn from(uri: String) -> Self {
        Self::new(uri)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes: Vec<_> = self.uris().iter().flatten().map(describe).collect();
        f.debug_struct("Endpoint").field("nodes", &nodes).finish_non_exhaustive()
    }
}
