//! The pages on a free port, and a client that sends what a browser would.

use lapin_poison_guard::ui::{Server, Ui, User};
use reqwest::header::HeaderMap;
use reqwest::{Client, RequestBuilder, Url};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::wait_until;
use crate::world::World;

pub type Fields<'a> = &'a [(&'a str, &'a str)];

pub struct Site {
    /// It ends with a slash.
    pub link: String,
    pub dlq: String,
    pub client: Client,
    _server: Option<AbortOnDropHandle<()>>,
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    /// After redirects.
    pub url: Url,
    pub headers: HeaderMap,
    pub html: String,
}

pub fn client() -> Client {
    #[allow(deprecated, reason = "reqwest needs a provider even for plain HTTP, and the crate has this one")]
    let _installed_already = rustls::crypto::ring::default_provider().install_default();
    Client::builder().no_proxy().build().unwrap()
}

pub async fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

pub fn encode(fields: Fields) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

impl Site {
    /// For the world's DLQ, with changes allowed.
    pub async fn of(world: &World) -> Self {
        Self::serve(Ui::new(world.endpoint()).queue(&world.dlq).allow_changes(true), &world.dlq).await
    }

    pub async fn serve(ui: Ui, dlq: &str) -> Self {
        let server = Server::new(ui, listener().await, User::new("on-call")).unwrap().allow_host("ops.example");
        let link = server.link();
        let task = tokio::spawn(async { server.run(std::future::pending()).await.unwrap() });
        Self { _server: Some(AbortOnDropHandle::new(task)), ..Self::at(&link, dlq) }
    }

    pub fn at(link: &str, dlq: &str) -> Self {
        Self { link: link.into(), dlq: dlq.into(), client: client(), _server: None }
    }

    pub fn url(&self, page: &str, fields: Fields) -> String {
        format!("{}{page}?{}", self.link, encode(&[&[("dlq", self.dlq.as_str())], fields].concat()))
    }

    /// The page, once it waits for nothing.
    pub async fn get(&self, page: &str, fields: Fields<'_>) -> Page {
        self.until(&self.url(page, fields), |page| !page.html.contains(r#"data-poll="500""#)).await
    }

    pub async fn until(&self, url: &str, wanted: impl Fn(&Page) -> bool) -> Page {
        let mut last = None;
        wait_until(&format!("{url} is as wanted"), async || wanted(last.insert(send(self.client.get(url)).await)))
            .await;
        last.unwrap()
    }

    pub async fn post(&self, url: &str, fields: Fields<'_>) -> Page {
        send(self.client.post(url).header("sec-fetch-site", "same-origin").body(encode(fields))).await
    }

    /// Looks, and then asks for a preview.
    pub async fn preview(&self, action: &str, fields: Fields<'_>) -> Page {
        self.get("failures", &[]).await;
        self.post(&self.url("preview", &[("action", action)]), fields).await
    }

    /// Confirms a preview, and returns the page that the change ends with.
    pub async fn confirm(&self, preview: &Page, fields: Fields<'_>) -> Page {
        self.post(preview.url.as_str(), &[&[("why", "a test")], fields].concat()).await;
        self.ended(preview).await
    }

    pub async fn ended(&self, change: &Page) -> Page {
        self.until(change.url.as_str(), |page| page.html.contains(r#"data-poll="0""#)).await
    }

    pub async fn look_again(&self) -> Page {
        self.post(&self.url("look", &[]), &[]).await;
        self.get("failures", &[]).await
    }
}

pub async fn send(request: RequestBuilder) -> Page {
    let response = request.send().await.unwrap();
    let (status, url, headers) = (response.status().as_u16(), response.url().clone(), response.headers().clone());
    Page { status, url, headers, html: String::from_utf8_lossy(&response.bytes().await.unwrap()).into() }
}

impl Page {
    /// What a person reads, with a space for each run of tags.
    pub fn text(&self) -> String {
        let parts = self.html.split('<').map(|part| part.split_once('>').map_or(part, |(_tag, text)| text));
        let text = parts.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
        text.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", "\"").replace("&amp;", "&")
    }

    #[track_caller]
    pub fn says(self, status: u16, text: &str) -> Self {
        assert!(
            self.status == status && self.text().contains(text),
            "not {status} {text:?}: {} {}",
            self.status,
            self.text()
        );
        self
    }

    #[track_caller]
    pub fn lacks(self, text: &str) -> Self {
        assert!(!self.text().contains(text), "{text:?} is in: {}", self.text());
        self
    }

    /// Each link and form action that contains `part`, as a whole URL.
    pub fn links(&self, part: &str) -> Vec<String> {
        let values = ["href=\"", "action=\""].into_iter().flat_map(|start| self.html.split(start).skip(1));
        let values = values.map(|rest| rest.split('"').next().unwrap().replace("&amp;", "&"));
        values.filter(|link| link.contains(part)).map(|link| self.url.join(&link).unwrap().into()).collect()
    }

    /// The ids of the listed messages, from the top.
    pub fn listed(&self) -> Vec<String> {
        self.html.split(r#"name="pick" value=""#).skip(1).map(|rest| rest[..36].into()).collect()
    }
}
