//! MinIO, with one empty bucket.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::process::{Server, free_addresses};
use crate::environments::MINIO;

pub(super) const BUCKET: &str = "reslice";
pub(super) const KEY: &str = "reslice-test-key";
pub(super) const SECRET: &str = "reslice-test-secret";

/// A running MinIO, which stops and loses its data when this is dropped.
pub(crate) struct Minio {
    _server: Server,
    folder: TempDir,
    address: SocketAddr,
}

impl Minio {
    pub(crate) fn start() -> Result<Self> {
        let mut command = Command::new(MINIO.program("minio")?);
        let folder = tempfile::tempdir()?;
        let [address] = free_addresses()?;
        let data = folder.path().join("data");
        std::fs::create_dir_all(data.join(BUCKET))?;
        command
            .arg("server")
            .arg(data)
            .args(["--address", &address.to_string()])
            .env_clear()
            .env("HOME", folder.path());
        command.envs([("MINIO_ROOT_USER", KEY), ("MINIO_ROOT_PASSWORD", SECRET)]);
        command.envs([
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("PATH", "/usr/bin:/bin"),
        ]);
        let mut server = Server::spawn(&mut command, &folder.path().join("log"))?;
        server.wait_until(|_| is_healthy(address).unwrap_or(false))?;
        Ok(Self {
            _server: server,
            folder,
            address,
        })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Points `command` at this server and at no other. `RESLICE_TEST_S3` is the bucket's URL.
    pub(crate) fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("AWS_"))
        {
            command.env_remove(name);
        }
        command
            .envs([
                ("AWS_ACCESS_KEY_ID", KEY),
                ("AWS_SECRET_ACCESS_KEY", SECRET),
                ("AWS_EC2_METADATA_DISABLED", "true"),
            ])
            .envs([
                ("AWS_DEFAULT_REGION", "us-east-1"),
                ("NO_PROXY", "127.0.0.1"),
                ("no_proxy", "127.0.0.1"),
            ])
            // Neither file exists, so no profile of the user's has a say.
            .env("AWS_CONFIG_FILE", self.folder.path().join("aws-config"))
            .env(
                "AWS_SHARED_CREDENTIALS_FILE",
                self.folder.path().join("aws-credentials"),
            )
            .env("AWS_ENDPOINT_URL", format!("http://{}", self.address))
            .env("RESLICE_TEST_S3", format!("s3://{BUCKET}"))
            .env(
                "RESLICE_TEST_S3_UPLOADS",
                self.folder.path().join("data/.minio.sys/multipart"),
            )
    }
}

fn is_healthy(address: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    let mut answer = String::new();
    write!(
        stream,
        "GET /minio/health/cluster HTTP/1.0\r\nHost: {address}\r\n\r\n"
    )?;
    stream.read_to_string(&mut answer)?;
    Ok(answer.split(' ').nth(1) == Some("200"))
}
