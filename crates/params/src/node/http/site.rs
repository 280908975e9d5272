//! What each request is answered with.

use std::cell::OnceCell;
use std::net::IpAddr;

use mio::net::TcpStream;
use ndwire_transport::{Bytes, is_tcp_peer_trusted};

use super::metrics;
use super::observer::Observer;
use crate::NodeStatus;

const PAGE: &str = include_str!("page.html");
const MAX_HEADERS: usize = 100;

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The page loads nothing but the status, and the browser turns no string into markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    img-src data:; connect-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(super) struct Request {
    method: String,
    path: String,
    host: Option<String>,
}

impl Request {
    /// `None` while `head` is incomplete.
    pub fn parse(head: &[u8]) -> Result<Option<Self>, httparse::Error> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        Ok(request.parse(head)?.is_complete().then(|| {
            let host = request.headers.iter().find(|it| it.name.eq_ignore_ascii_case("host"));
            Self {
                method: request.method.unwrap_or_default().to_owned(),
                path: request.path.and_then(|it| it.split('?').next()).unwrap_or("/").to_owned(),
                host: host.map(|it| String::from_utf8_lossy(it.value).to_lowercase()),
            }
        }))
    }

    /// Whether it names its host in a way that no stranger's DNS can point here. A page whose own
    /// name has been rebound to loopback sends that name.
    fn names_host_safely(&self) -> bool {
        let Some(host) = &self.host else { return true };
        let name =
            host.rsplit_once(':').filter(|it| !it.1.ends_with(']')).map_or(&**host, |it| it.0);
        name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    }
}

pub(super) fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// A status, and its forms once they are asked for.
struct Look {
    status: NodeStatus,
    json: OnceCell<Bytes>,
    metrics: OnceCell<Bytes>,
}

/// An HTTP status, and a line that explains it.
type Fault = (&'static str, &'static str);

pub(super) struct Site {
    observer: Observer,
    /// Whether it listens on loopback.
    is_private: bool,
    /// Whether only this user and root get the status.
    checks_user: bool,
    /// The inner `None` is a node that did not answer.
    look: Option<Option<Look>>,
}

impl Site {
    pub fn new(observer: Observer, is_private: bool, checks_user: bool) -> Self {
        Self { observer, is_private, checks_user, look: None }
    }

    /// The head and the body of the response.
    pub fn answer(&mut self, request: Option<&Request>, stream: &TcpStream) -> [Bytes; 2] {
        let unreadable = ("400 Bad Request", "the request is too long, or is not HTTP/1\n");
        let (status, kind, body) =
            match request.ok_or(unreadable).and_then(|it| self.route(it, stream)) {
                Ok((kind, body)) => ("200 OK", kind, body),
                Err((status, reason)) => (status, TEXT, reason.into()),
            };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\n\
             Content-Security-Policy: {POLICY}\r\nX-Content-Type-Options: nosniff\r\n\r\n",
            body.len()
        );
        let has_body = request.is_none_or(|it| it.method != "HEAD");
        [head.into(), if has_body { body } else { Bytes::new() }]
    }

    /// Has the next answer look at the node again.
    pub fn forget(&mut self) {
        self.look = None;
    }

    fn route(
        &mut self,
        request: &Request,
        stream: &TcpStream,
    ) -> Result<(&'static str, Bytes), Fault> {
        if self.is_private && !request.names_host_safely() {
            return Err((
                "403 Forbidden",
                "on loopback, the host must be localhost or an address\n",
            ));
        }
        if !matches!(&*request.method, "GET" | "HEAD") {
            return Err(("405 Method Not Allowed", "everything here is read-only\n"));
        }
        let is_trusted = || {
            let addresses = stream.local_addr().ok().zip(stream.peer_addr().ok());
            addresses.is_some_and(|(local, peer)| is_tcp_peer_trusted(local, peer).unwrap_or(false))
        };
        match &*request.path {
            "/status" | "/metrics" if self.checks_user && !is_trusted() => Err((
                "403 Forbidden",
                "only the node's user and root can read its status, unless it has plaintext\n",
            )),
            "/" => Ok(("text/html; charset=utf-8", PAGE.into())),
            "/healthz" => self.look().map(|_| (TEXT, "ok\n".into())),
            "/status" => self.look().map(|Look { status, json, .. }| {
                let encode = || format!("{}\n", serde_json::json!(status)).into();
                ("application/json", json.get_or_init(encode).clone())
            }),
            "/metrics" => self.look().map(|Look { status, metrics, .. }| {
                (OPEN_METRICS, metrics.get_or_init(|| metrics::encode(status).into()).clone())
            }),
            _ => Err(("404 Not Found", "there are /, /status, /metrics and /healthz\n")),
        }
    }

    fn look(&mut self) -> Result<&Look, Fault> {
        let new = |status| Look { status, json: OnceCell::new(), metrics: OnceCell::new() };
        let look = self.look.get_or_insert_with(|| self.observer.status().map(new));
        look.as_ref().ok_or(("503 Service Unavailable", "the node is busy, or has stopped\n"))
    }
}
