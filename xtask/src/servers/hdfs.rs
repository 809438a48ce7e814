//! An HDFS of one name node and one data node.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::process::{Server, free_addresses};
use crate::environments::{JAVA, PYSPARK};

pub(super) struct Hdfs {
    _nodes: [Server; 2],
    folder: TempDir,
    address: SocketAddr,
}

impl Hdfs {
    pub(super) fn start() -> Result<Self> {
        let jars = PYSPARK.install()?.join("site-packages/pyspark/jars");
        let java = JAVA.program("java")?;
        let folder = tempfile::tempdir()?;
        let home = folder.path();
        let address = write_configuration(home)?;
        let spawn = |class: &str, arguments: &[&str]| {
            let mut command = Command::new(&java);
            command.args([
                "-Xmx256m",
                "-XX:TieredStopAtLevel=1",
                "-XX:+UseSerialGC",
                "-Djava.net.preferIPv4Stack=true",
            ]);
            command
                .args([
                    "-Djdk.net.hosts.file=hosts",
                    "-cp",
                    &format!(".:{}/*", jars.display()),
                ])
                .current_dir(home);
            command
                .arg(format!("org.apache.hadoop.hdfs.server.{class}"))
                .args(arguments);
            Server::spawn(&mut command, &home.join(format!("{class}.log")))
        };
        spawn("namenode.NameNode", &["-format", "-force"])?
            .wait_until(|log| log.contains("Exiting with status 0"))?;
        let mut nodes = [
            spawn("namenode.NameNode", &[])?,
            spawn("datanode.DataNode", &[])?,
        ];
        nodes[0].wait_until(|log| log.contains("NameNode RPC up"))?;
        nodes[1].wait_until(|log| log.contains("Successfully sent block report"))?;
        Ok(Self {
            _nodes: nodes,
            folder,
            address,
        })
    }

    /// Points `command` at this cluster. `RESLICE_TEST_HDFS` is its URL.
    pub(super) fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env("HADOOP_CONF_DIR", self.folder.path())
            .env("RESLICE_TEST_HDFS", format!("hdfs://{}", self.address))
    }
}

/// Returns the name node's address.
fn write_configuration(home: &Path) -> Result<SocketAddr> {
    let [address, name_http, data, data_ipc, data_http] = free_addresses()?;
    let core = [
        ("fs.defaultFS", format!("hdfs://{address}")),
        ("hadoop.tmp.dir", home.join("data").display().to_string()),
    ];
    let hdfs = [
        ("dfs.replication", "1".into()),
        ("dfs.webhdfs.enabled", "false".into()),
        // Small, so that the tests cross block boundaries.
        ("dfs.blocksize", (1 << 20).to_string()),
        ("dfs.datanode.hostname", "127.0.0.1".into()),
        ("dfs.namenode.http-address", name_http.to_string()),
        ("dfs.datanode.address", data.to_string()),
        ("dfs.datanode.ipc.address", data_ipc.to_string()),
        ("dfs.datanode.http.address", data_http.to_string()),
    ];
    fs::write(home.join("core-site.xml"), xml(&core))?;
    fs::write(home.join("hdfs-site.xml"), xml(&hdfs))?;
    // With this file Java asks no name server, and this machine's own name means loopback.
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    fs::write(home.join("hosts"), format!("127.0.0.1 localhost {host}"))?;
    let logging = "log4j.rootLogger=INFO,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n\
                   log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n";
    fs::write(home.join("log4j.properties"), logging)?;
    for name in ["hdfs", "datanode", "static"] {
        fs::create_dir_all(home.join("webapps").join(name))?;
    }
    Ok(address)
}

fn xml(properties: &[(&str, String)]) -> String {
    let property = |(name, value): &(&str, String)| {
        format!("<property><name>{name}</name><value>{value}</value></property>")
    };
    format!(
        "<configuration>{}</configuration>",
        properties.iter().map(property).collect::<String>()
    )
}
