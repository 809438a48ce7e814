//! Keeps the keys that sign requests, and renews them before they expire.
//!
//! AWS's own cache works only inside one of its service clients, and aws-config's providers have none.

use std::fmt::{self, Debug};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;

use super::chain;
use super::variables::variable;
use crate::remote::lock;

/// Keys are renewed this long before they expire, or at half their life if that is later.
const MARGIN: Duration = Duration::from_secs(5 * 60);
/// For keys that name no expiry, as in AWS's SDKs.
const DEFAULT_LIFE: Duration = Duration::from_secs(15 * 60);
/// The bounds of the pause between two attempts.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Why there are no keys, in one line for the user. It is the source of the client's error.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoKeys(String);

/// Nothing is loaded until a request has to be signed.
#[derive(Default)]
pub(super) struct Keys {
    state: Mutex<State>,
    /// Held by the one request that asks the chain.
    turn: tokio::sync::Mutex<()>,
}

/// Times are by the wall clock, which goes on while a machine sleeps.
#[derive(Default)]
struct State {
    held: Option<Held>,
    /// The keys before `held`, which a request under way may still carry.
    former: Option<Held>,
    failure: Option<NoKeys>,
    next_attempt: Option<SystemTime>,
}

struct Held {
    keys: Arc<AwsCredential>,
    expiry: Option<SystemTime>,
}

impl Keys {
    async fn get(&self) -> Result<Arc<AwsCredential>, NoKeys> {
        if let Some(keys) = lock(&self.state).without_waiting(SystemTime::now()) {
            return Ok(keys);
        }
        let _turn = self.turn.lock().await;
        if let Some(answer) = lock(&self.state).recent_answer(SystemTime::now()) {
            return answer;
        }
        lock(&self.state).postpone(SystemTime::now());
        match chain::fetch().await {
            Ok(fresh) => Ok(lock(&self.state).replace(&fresh, SystemTime::now())),
            Err(cause) => {
                // `Fault` takes these words for an answer of S3, and a 404 from elsewhere must not pass for an absent file.
                let cause = cause.replace("status code: ", "status ");
                let failure = NoKeys(self.redact(cause));
                lock(&self.state).fall_back(failure, SystemTime::now())
            }
        }
    }

    /// Servers may quote a request's credentials in their answer.
    pub(super) fn redact(&self, mut text: String) -> String {
        let mut secrets = tokens_for_keys();
        let state = lock(&self.state);
        for Held { keys, .. } in state.held.iter().chain(&state.former) {
            secrets.extend(keys.token.clone());
            secrets.push(keys.secret_key.clone());
            secrets.push(keys.key_id.clone());
        }
        // A short test key, such as `minio`, would also blot out ordinary words.
        for secret in secrets.iter().filter(|secret| secret.len() >= 12) {
            text = text.replace(secret, "...");
        }
        text
    }
}

/// The secrets that the chain trades for keys.
fn tokens_for_keys() -> Vec<String> {
    let mut tokens = Vec::from_iter(variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
    for name in [
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
    ] {
        if let Some(Ok(token)) = variable(name).map(std::fs::read_to_string) {
            tokens.push(token.trim().into());
        }
    }
    tokens
}

impl State {
    fn is_due(&self, now: SystemTime) -> bool {
        self.next_attempt.is_none_or(|time| time <= now)
    }

    /// How much longer the keys hold. `None` if there are none, or they have expired.
    fn life(&self, now: SystemTime) -> Option<Duration> {
        match self.held.as_ref()?.expiry {
            Some(expiry) => expiry.duration_since(now).ok(),
            None => Some(DEFAULT_LIFE),
        }
    }

    fn valid_keys(&self, now: SystemTime) -> Option<Arc<AwsCredential>> {
        self.life(now)?;
        Some(self.held.as_ref()?.keys.clone())
    }

    fn without_waiting(&self, now: SystemTime) -> Option<Arc<AwsCredential>> {
        self.valid_keys(now).filter(|_| !self.is_due(now))
    }

    /// What came of the attempt that another request has just made.
    fn recent_answer(&self, now: SystemTime) -> Option<Result<Arc<AwsCredential>, NoKeys>> {
        if self.is_due(now) {
            return None;
        }
        match self.valid_keys(now) {
            Some(keys) => Some(Ok(keys)),
            None => self.failure.clone().map(Err),
        }
    }

    /// Lets other requests go on with the old keys for a while.
    fn postpone(&mut self, now: SystemTime) {
        let life = self.life(now).unwrap_or_default();
        self.next_attempt = Some(now + (life / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        self.failure = None;
    }

    fn replace(&mut self, fresh: &Credentials, now: SystemTime) -> Arc<AwsCredential> {
        let keys = Arc::new(AwsCredential {
            key_id: fresh.access_key_id().trim().into(),
            secret_key: fresh.secret_access_key().trim().into(),
            token: fresh.session_token().map(str::to_owned),
        });
        self.former = self.held.replace(Held {
            keys: keys.clone(),
            expiry: fresh.expiry(),
        });
        let life = self.life(now).unwrap_or_default();
        let wait = match fresh.expiry() {
            Some(_) => life.saturating_sub(MARGIN).max(life / 2),
            None => life,
        };
        self.next_attempt = Some(now + wait.max(SHORTEST_PAUSE));
        keys
    }

    fn fall_back(
        &mut self,
        failure: NoKeys,
        now: SystemTime,
    ) -> Result<Arc<AwsCredential>, NoKeys> {
        self.postpone(now);
        if let Some(keys) = self.valid_keys(now) {
            tracing::debug!("going on with the old keys: {failure}");
            return Ok(keys);
        }
        self.failure = Some(failure.clone());
        Err(failure)
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.get()
            .await
            .map_err(|cause| object_store::Error::Generic {
                store: "S3",
                source: Box::new(cause),
            })
    }
}

impl Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}
