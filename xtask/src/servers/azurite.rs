//! Azurite, Microsoft's emulator of Azure Blob Storage, with one empty container.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::process::{Server, forget_variables, free_addresses};
use crate::environments::{AZURITE, NODE};

const ACCOUNT: &str = "reslicetest";
/// `reslice-test-key-of-azurite` in Base64.
const KEY: &str = "cmVzbGljZS10ZXN0LWtleS1vZi1henVyaXRl";
const CONTAINER: &str = "reslice";

/// A running Azurite, which stops and loses its data when this is dropped.
pub(super) struct Azurite {
    _server: Server,
    _folder: TempDir,
    endpoint: String,
    sas_token: String,
}

impl Azurite {
    pub(super) fn start() -> Result<Self> {
        let node = NODE.program("node")?;
        let program = AZURITE.install()?.join("node_modules/.bin/azurite-blob");
        let folder = tempfile::tempdir()?;
        let [address] = free_addresses()?;
        let mut command = Command::new(&node);
        command
            .arg(program)
            .args(["--blobHost", &address.ip().to_string()])
            .args(["--blobPort", &address.port().to_string()])
            .args(["--disableTelemetry", "--silent", "--inMemoryPersistence"])
            .current_dir(&folder)
            .env_clear()
            .env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{KEY}"));
        let mut server = Server::spawn(&mut command, &folder.path().join("log"))?;
        server.wait_until(|log| log.contains("successfully listens"))?;

        let endpoint = format!("http://{address}/{ACCOUNT}");
        let made = Command::new(&node)
            .args(["--eval", include_str!("azurite.js")])
            .args([&endpoint, ACCOUNT, KEY, CONTAINER])
            .env_clear()
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(made.status.success(), "cannot make a container in Azurite");
        Ok(Self {
            _server: server,
            _folder: folder,
            endpoint,
            sas_token: String::from_utf8(made.stdout)?.trim().into(),
        })
    }

    /// Points `command` at this server and at no other. `RESLICE_TEST_AZURE` is the container's URL.
    pub(super) fn configure(&self, command: &mut Command) {
        forget_variables(command, "AZURE_");
        command
            .env("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
            .env("AZURE_STORAGE_ACCOUNT_KEY", KEY)
            .env("AZURE_STORAGE_ENDPOINT", &self.endpoint)
            .env("RESLICE_TEST_AZURE", format!("az://{CONTAINER}"))
            .env("RESLICE_TEST_AZURE_SAS", &self.sas_token);
    }
}
