//! Azure Blob Storage.

use object_store::ClientConfigKey;
use object_store::azure::{AzureConfigKey as Setting, MicrosoftAzure, MicrosoftAzureBuilder};

use super::objects::variables::{check_endpoint, check_plain, redact};
use super::objects::{self, Connector, Fault, Provider};
use crate::{Location, Result};

const NO_CREDENTIALS: &str = "no credentials were found; set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, \
                              or after `az login` AZURE_USE_AZURE_CLI=true";

pub(crate) fn locate(container: &str, path: &str) -> Result<Location> {
    objects::locate("az", container, path, || {
        connect(MicrosoftAzureBuilder::from_env().with_container_name(container))
    })
}

struct Azure {
    server: String,
    secrets: Vec<String>,
}

fn connect(mut builder: MicrosoftAzureBuilder) -> Result<(MicrosoftAzure, Azure), String> {
    let setting = |name| builder.get_config_value(&name);
    let account = setting(Setting::AccountName).filter(|account| !account.is_empty());
    let account = account.ok_or("set AZURE_STORAGE_ACCOUNT_NAME to the storage account's name")?;
    check_plain("AZURE_STORAGE_ACCOUNT_NAME", Some(&account))?;
    check_plain("AZURE_STORAGE_TOKEN", setting(Setting::Token).as_deref())?;
    check_plain(
        "AZURE_STORAGE_SAS_TOKEN",
        setting(Setting::SasKey).as_deref(),
    )?;
    let secret_settings = [
        Setting::AccessKey,
        Setting::SasKey,
        Setting::Token,
        Setting::ClientSecret,
        Setting::EncryptionKey,
    ];
    let mut secrets: Vec<_> = secret_settings.into_iter().filter_map(setting).collect();
    secrets.extend(signatures(&setting(Setting::SasKey).unwrap_or_default()));

    let mut server = format!("the Azure storage account {account}");
    if let Some(endpoint) = setting(Setting::Endpoint) {
        check_endpoint("AZURE_STORAGE_ENDPOINT", &endpoint)?;
        if endpoint.starts_with("http://") {
            builder = builder.with_config(Setting::Client(ClientConfigKey::AllowHttp), "true");
        }
        server = endpoint;
    }
    let azure = Azure { server, secrets };
    let client = builder
        .with_retry(objects::retries())
        .with_http_connector(Connector)
        .build()
        .map_err(|error| azure.redact(format!("the Azure settings are not valid: {error}")))?;
    Ok((client, azure))
}

/// The secret part of a SAS token, as it was given and decoded.
fn signatures(token: &str) -> Vec<String> {
    let mut fields = token.split(['?', '&']);
    let Some(given) = fields.find_map(|field| field.strip_prefix("sig=")) else {
        return Vec::new();
    };
    let decoded = object_store::path::Path::from_url_path(given);
    let decoded = decoded.map(String::from).unwrap_or_default();
    vec![given.into(), decoded]
}

impl Provider for Azure {
    fn server(&self) -> String {
        self.server.clone()
    }

    fn redact(&self, text: String) -> String {
        redact(text, &self.secrets)
    }

    fn explain(&self, fault: &Fault) -> Option<String> {
        let code = match fault {
            Fault::Answer(answer) => answer.code.as_str(),
            Fault::NoCredentials => return Some(NO_CREDENTIALS.into()),
            _ => return None,
        };
        let is_about_the_key = [
            "AuthenticationFailed",
            "AuthorizationFailure",
            "InvalidAuthenticationInfo",
        ];
        is_about_the_key.contains(&code).then(|| {
            format!(
                "{} does not accept the key or token ({code}); check AZURE_STORAGE_ACCOUNT_KEY or \
                 AZURE_STORAGE_SAS_TOKEN, and the account's firewall",
                self.server
            )
        })
    }

    fn keeps_parts_with_the_object(&self) -> bool {
        true
    }
}
