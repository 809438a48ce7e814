//! The certificates of `AWS_CA_BUNDLE`, for S3 and for the servers that give out keys.

use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use aws_types::sdk_config::SharedHttpClient;
use object_store::{Certificate, ClientOptions};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::profile::Profile;
use super::variables::variable;

/// Certificates to trust beside the system's, as PEM.
pub(super) struct Trust(Vec<u8>);

impl Trust {
    pub(super) fn load(profile: &Profile) -> Result<Self, String> {
        let path = variable("AWS_CA_BUNDLE");
        let Some(path) = path.as_deref().or(profile.get("ca_bundle")) else {
            return Ok(Self(Vec::new()));
        };
        let failed =
            |cause: &dyn std::fmt::Display| format!("cannot read AWS_CA_BUNDLE, {path}: {cause}");
        let bundle = std::fs::read(path).map_err(|cause| failed(&cause))?;
        // AWS's HTTP client panics on a certificate that fails these steps.
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(&bundle) {
            let certificate = certificate.map_err(|cause| failed(&cause))?;
            roots.add(certificate).map_err(|cause| failed(&cause))?;
        }
        Ok(Self(bundle))
    }

    pub(super) fn client_options(&self) -> Result<ClientOptions, String> {
        let mut options = ClientOptions::new();
        let certificates = Certificate::from_pem_bundle(&self.0);
        for certificate in certificates.map_err(|cause| cause.to_string())? {
            options = options.with_root_certificate(certificate);
        }
        Ok(options)
    }

    /// The client with which aws-config asks for keys. Like the one for S3, it heeds the proxy variables.
    pub(super) fn http_client(&self) -> Result<SharedHttpClient, String> {
        let store = TrustStore::default().with_pem_certificate(self.0.clone());
        let context = TlsContext::builder().with_trust_store(store).build();
        let context = context.map_err(|cause| cause.to_string())?;
        Ok(
            Builder::new().build_with_connector_fn(move |settings, components| {
                let mut builder = Connector::builder()
                    .tls_provider(Provider::Rustls(CryptoMode::Ring))
                    .tls_context(context.clone())
                    .proxy_config(ProxyConfig::from_env());
                builder.set_connector_settings(settings.cloned());
                builder.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
                builder.build()
            }),
        )
    }
}
