//! Google Cloud Storage, through its XML API.

use object_store::gcp::{
    GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey as Setting,
};

use super::objects::variables::{check_endpoint, check_plain, redact};
use super::objects::{self, Connector, Fault, Provider};
use crate::{Location, Result};

const SIGN_IN: &str =
    "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";

pub(crate) fn locate(bucket: &str, path: &str) -> Result<Location> {
    objects::locate("gs", bucket, path, || {
        connect(GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket))
    })
}

struct Gcs {
    server: String,
    secrets: Vec<String>,
}

fn connect(builder: GoogleCloudStorageBuilder) -> Result<(GoogleCloudStorage, Gcs), String> {
    let setting = |name| builder.get_config_value(&name);
    check_plain(
        "GOOGLE_BEARER_TOKEN",
        setting(Setting::BearerToken).as_deref(),
    )?;
    for (name, variable) in [
        (Setting::ServiceAccount, "GOOGLE_SERVICE_ACCOUNT"),
        (
            Setting::ApplicationCredentials,
            "GOOGLE_APPLICATION_CREDENTIALS",
        ),
    ] {
        // The library would quote the key, as the name of a file that it cannot open.
        if setting(name).is_some_and(|path| path.contains('{')) {
            return Err(format!(
                "{variable} must name a file; put the key itself into GOOGLE_SERVICE_ACCOUNT_KEY"
            ));
        }
    }
    let endpoint = setting(Setting::BaseUrl);
    if let Some(endpoint) = &endpoint {
        check_endpoint("GOOGLE_BASE_URL", endpoint)?;
    }
    let secret_settings = [Setting::ServiceAccountKey, Setting::BearerToken];
    let gcs = Gcs {
        server: endpoint.unwrap_or_else(|| "Google Cloud Storage".into()),
        secrets: secret_settings.into_iter().filter_map(setting).collect(),
    };
    let client = builder
        .with_retry(objects::retries())
        .with_http_connector(Connector)
        .build()
        .map_err(|error| {
            // Of JSON that was quoted once too often, the parser repeats the whole text.
            let cause = error.to_string();
            let cause = cause.split(['"', '\n']).next().unwrap_or_default();
            gcs.redact(format!("the Google settings are not valid: {cause}"))
        })?;
    Ok((client, gcs))
}

impl Provider for Gcs {
    fn server(&self) -> String {
        self.server.clone()
    }

    fn redact(&self, text: String) -> String {
        redact(text, &self.secrets)
    }

    fn explain(&self, fault: &Fault) -> Option<String> {
        match fault {
            Fault::NoCredentials => Some(format!(
                "no credentials were found; {SIGN_IN}, or for a public bucket GOOGLE_SKIP_SIGNATURE=true"
            )),
            Fault::Answer(answer) if answer.status == 401 => Some(format!(
                "{} does not accept the credentials; {SIGN_IN}",
                self.server
            )),
            _ => None,
        }
    }
}
