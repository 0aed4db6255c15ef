//! The pages on a port of their own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::{fmt, io};

use axum::{Router, middleware};
use tokio::net::TcpListener;

use super::access::TokenLogin;
use super::{App, Ui, User, pages};

/// Serves the pages over plain HTTP to those who have its [link](Self::link), which holds a random token.
#[must_use]
pub struct Server {
    ui: Ui,
    listener: TcpListener,
    address: SocketAddr,
    login: TokenLogin,
}

impl Server {
    /// Prepares to serve `ui` on `listener`. The audit trail lists each change under `user`.
    pub fn new(ui: Ui, listener: TcpListener, user: User) -> io::Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
        let login = TokenLogin { token: format!("{:032x}", u128::from_le_bytes(random)), hosts: Vec::new(), user };
        Ok(Self { ui, address: listener.local_addr()?, listener, login })
    }

    /// Also answers under this host name. By default it answers only to `localhost` and to IP addresses.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.login.hosts.push(name.into());
        self
    }

    /// The address of the first page.
    pub fn link(&self) -> String {
        let ip = match self.address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        format!("http://{}/{}/", SocketAddr::new(ip, self.address.port()), self.login.token)
    }

    /// Serves until `shutdown` completes. It then stops the changes that run, and waits for them.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> io::Result<()> {
        let app = Arc::new(App::new(self.ui));
        let router = Router::new().nest_service(&format!("/{}", self.login.token), pages::router(app.clone()));
        let router = router.layer(middleware::from_fn_with_state(Arc::new(self.login), TokenLogin::check));
        tokio::select! {
            result = axum::serve(self.listener, router).into_future() => result?,
            () = shutdown => {}
        }
        app.changes.stop_all().await;
        Ok(())
    }
}

/// Leaves out the token.
impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
