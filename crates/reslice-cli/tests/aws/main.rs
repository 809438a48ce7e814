//! S3 as the AWS tools see it: endpoints, credentials and checksums, against mocks on loopback.
#![cfg(feature = "s3")]
#![allow(clippy::unwrap_used, reason = "the helpers of tests may panic too")]

mod credentials;
mod endpoints;
mod mock;
#[path = "../support/mod.rs"]
mod support;
mod uploads;

use std::process::Command;

use mock::{Answer, Request, Server};
use support::{Outcome, Scratch, outcome};

const RUN: &str = "s3://bucket/run";
/// Every secret of these tests has this in it.
const SECRET: &str = "hush-hush-hush";
const KEYS: [(&str, &str); 2] = [
    ("AWS_ACCESS_KEY_ID", "FROM-VARIABLES"),
    ("AWS_SECRET_ACCESS_KEY", SECRET),
];

/// A user with a home of their own, who can reach nothing but loopback.
struct User {
    home: Scratch,
    s3: Server,
    /// The proxy for all other hosts, which passes nothing on.
    elsewhere: Server,
}

impl User {
    fn new() -> Self {
        Self::of(Server::s3())
    }

    fn of(s3: Server) -> Self {
        let home = Scratch::empty();
        std::fs::create_dir(home.path(".aws")).unwrap();
        let elsewhere = Server::start(|_| Answer::new(403, ""));
        Self {
            home,
            s3,
            elsewhere,
        }
    }

    fn config(&self, text: &str) {
        self.home.write(".aws/config", text);
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.home.command(arguments);
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.home.path(""))
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.elsewhere.url)
            .env("HTTP_PROXY", &self.elsewhere.url)
            .env("HTTPS_PROXY", &self.elsewhere.url)
            .env("NO_PROXY", "127.0.0.1")
            .env("AWS_ENDPOINT_URL_S3", &self.s3.url);
        command
    }

    fn latest(&self, variables: &[(&str, &str)]) -> Outcome {
        let mut command = self.command(&["latest", RUN]);
        outcome(command.envs(variables.iter().copied()))
    }

    /// The listing with which `latest` learns that the run is empty.
    fn listing(&self, variables: &[(&str, &str)]) -> Request {
        let said = self.latest(variables);
        assert_eq!(said.status, Some(1), "{}", said.stderr);
        assert!(self.elsewhere.take().is_empty());
        let listing = self.s3.take().into_iter().find(Request::is_listing);
        listing.expect("a listing")
    }

    /// Checks for one line, with the URL and `cause` and no secret.
    fn is_refused(&self, variables: &[(&str, &str)], cause: &str) {
        let Outcome { status, stderr, .. } = self.latest(variables);
        assert_eq!(status, Some(2), "{stderr}");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(stderr.contains(RUN) && stderr.contains(cause), "{stderr}");
        assert!(!stderr.contains("hush"), "{stderr}");
    }
}

fn with_keys<'a>(variables: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    [&KEYS, variables].concat()
}
