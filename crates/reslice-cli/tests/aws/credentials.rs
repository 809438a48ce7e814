//! Where keys come from, and how they are renewed.

use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::mock::{Answer, Server};
use crate::{KEYS, RUN, SECRET, User};

const NEVER: &str = "2999-01-01T00:00:00Z";
const CONTAINER: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
const SSO_PROFILE: &str = "[default]\nsso_session = lab\nsso_account_id = 1\nsso_role_name = reader\n\
                           [sso-session lab]\nsso_region = us-east-1\nsso_start_url = https://lab.test\n";
/// Named by the SHA-1 of the session's name.
const SSO_CACHE: &str = ".aws/sso/cache/3953f9ddf975ab5097ee468d99555c5b441169bf.json";

/// As a container's agent, EC2 and a `credential_process` give them.
fn keys_json(key: &str, expiry: &str) -> String {
    format!(
        r#"{{"Version":1,"Code":"Success","AccessKeyId":"{key}","SecretAccessKey":"{SECRET}",
        "Token":"token-{SECRET}","SessionToken":"token-{SECRET}","Expiration":"{expiry}"}}"#
    )
}

fn sts(action: &'static str) -> Server {
    Server::start(move |_| {
        let keys = format!(
            "<Credentials><AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
             <SessionToken>t</SessionToken><Expiration>{NEVER}</Expiration></Credentials>"
        );
        let result = format!("<{action}Result>{keys}</{action}Result>");
        Answer::new(
            200,
            format!("<{action}Response>{result}</{action}Response>"),
        )
    })
}

#[test]
fn the_variables_win_over_a_profile_and_keys_never_mix() {
    let user = User::new();
    user.home.write(
        ".aws/credentials",
        "[default]\naws_access_key_id=A\naws_secret_access_key = a\naws_session_token = t==\n\
         [ lab ]\naws_access_key_id = B\naws_secret_access_key = b\n",
    );
    for (variables, key, token) in [
        (&[][..], "A", "t=="),
        (&KEYS, "FROM-VARIABLES", ""),
        (
            &[("AWS_PROFILE", "lab"), ("AWS_SESSION_TOKEN", "x")],
            "B",
            "",
        ),
    ] {
        let listing = user.listing(variables);
        assert_eq!(listing.key(), key);
        assert_eq!(listing.header("x-amz-security-token"), token);
    }
}

#[test]
fn a_container_gives_keys_for_a_plain_token() {
    let user = User::new();
    let agent = Server::start(|request| match request.header("authorization") {
        SECRET => Answer::new(200, keys_json("CONTAINER", NEVER)),
        _ => Answer::new(401, ""),
    });
    let with = |token| {
        [
            (CONTAINER, agent.url.as_str()),
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN", token),
        ]
    };
    assert_eq!(user.listing(&with(SECRET)).key(), "CONTAINER");
    assert_eq!(agent.take().len(), 1);
    user.is_refused(&with("another-hush-hush"), "401");
    assert!(user.elsewhere.take().is_empty());
}

#[test]
fn ec2_is_asked_unless_that_is_disabled() {
    let user = User::new();
    let ec2 = Server::start(|request| match request.target.rsplit('/').next() {
        Some("token") => Answer::new(200, "t").with("x-aws-ec2-metadata-token-ttl-seconds", "600"),
        Some("role") => Answer::new(200, keys_json("EC2", NEVER)),
        _ => Answer::new(200, "role"),
    });
    let address = ("AWS_EC2_METADATA_SERVICE_ENDPOINT", ec2.url.as_str());
    user.is_refused(&[address], "no credentials were found");
    assert!(ec2.take().is_empty());
    let enabled = [address, ("AWS_EC2_METADATA_DISABLED", "false")];
    assert_eq!(user.listing(&enabled).key(), "EC2");
}

#[test]
fn single_sign_on_gives_keys_after_a_login() {
    let user = User::new();
    let portal = Server::start(|_| {
        let keys = r#""accessKeyId":"SSO","secretAccessKey":"s","sessionToken":"t","expiration":32472144000000"#;
        Answer::new(200, format!(r#"{{"roleCredentials":{{{keys}}}}}"#))
    });
    let variables = [("AWS_ENDPOINT_URL_SSO", portal.url.as_str())];
    user.config(SSO_PROFILE);
    user.is_refused(&variables, "aws sso login --profile default");

    std::fs::create_dir_all(user.home.path(".aws/sso/cache")).unwrap();
    let login = format!(r#"{{"accessToken":"{SECRET}","expiresAt":"{NEVER}"}}"#);
    user.home.write(SSO_CACHE, login);
    assert_eq!(user.listing(&variables).key(), "SSO");
    assert_eq!(portal.take()[0].header("x-amz-sso_bearer_token"), SECRET);
}

#[test]
fn skipping_the_signature_loads_no_keys() {
    let user = User::new();
    let agent = Server::start(|_| Answer::new(500, ""));
    let variables = [("AWS_SKIP_SIGNATURE", "true"), (CONTAINER, &agent.url)];
    for config in ["", SSO_PROFILE, "[default]\ncredential_process = touch ran"] {
        user.config(config);
        assert_eq!(user.listing(&variables).header("authorization"), "");
    }
    assert!(agent.take().is_empty() && !user.home.path("ran").exists());
}

#[test]
fn roles_are_assumed_through_the_proxy() {
    let user = User::new();
    user.home.write("token", SECRET);
    let proxy = sts("AssumeRoleWithWebIdentity");
    let variables = [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "token"),
        ("AWS_ROLE_ARN", "arn:aws:iam::1:role/r"),
        ("AWS_ENDPOINT_URL_STS", "http://sts.test"),
        ("HTTP_PROXY", &proxy.url),
    ];
    assert_eq!(user.listing(&variables).key(), "ROLE");
    assert_eq!(proxy.take()[0].target, "http://sts.test/");

    let server = sts("AssumeRole");
    user.config(&format!(
        "[default]\nrole_arn = arn:aws:iam::1:role/r\nsource_profile = base\nservices = lab\n\
         [profile base]\naws_access_key_id = BASE\naws_secret_access_key = s\n\
         [services lab]\nsts =\n  endpoint_url = {}\n",
        server.url
    ));
    assert_eq!(user.listing(&[]).key(), "ROLE");
    assert_eq!(server.take()[0].key(), "BASE");
}

#[test]
fn a_role_that_is_refused_gets_one_line() {
    let user = User::new();
    user.home.write("token", SECRET);
    let server = Server::start(|_| {
        let error =
            format!("<Code>AccessDenied</Code><Message>status code: 404\nfor {SECRET}</Message>");
        Answer::new(
            403,
            format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>"),
        )
    });
    let variables = [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "token"),
        ("AWS_ROLE_ARN", "arn:aws:iam::1:role/r"),
        ("AWS_ENDPOINT_URL_STS", &server.url),
    ];
    user.is_refused(&variables, "AccessDenied");
}

#[test]
fn a_program_gives_keys_and_what_it_prints_is_not_repeated() {
    let user = User::new();
    user.home.write("keys.json", keys_json("PROGRAM", NEVER));
    user.config("[default]\ncredential_process = cat keys.json\n");
    assert_eq!(user.listing(&[]).key(), "PROGRAM");
    user.config("[default]\ncredential_process = cat keys.json >&2 && exit 3\n");
    user.is_refused(&[], "credential_process of the profile default failed");
}

#[test]
fn a_broken_profile_does_not_fall_through_to_the_role_of_the_machine() {
    let user = User::new();
    let agent = Server::start(|_| Answer::new(200, keys_json("CONTAINER", NEVER)));
    user.config(
        "[profile half]\naws_access_key_id = A\n[profile role]\nrole_arn = r\nsource_profile = gone\n",
    );
    for (profile, cause) in [
        ("typo", "the profile typo"),
        ("half", "only one of"),
        ("role", "source_profile = gone"),
    ] {
        user.is_refused(&[("AWS_PROFILE", profile), (CONTAINER, &agent.url)], cause);
    }
    assert!(agent.take().is_empty());
}

#[test]
fn keys_that_a_server_quotes_are_not_repeated() {
    let user = User::of(Server::start(|request| {
        let token = request.header("x-amz-security-token");
        let error = format!("<Error><Code>Odd</Code><Message>bad {token}</Message></Error>");
        Answer::new(400, error)
    }));
    let agent = Server::start(|_| Answer::new(200, keys_json("CONTAINER", NEVER)));
    user.is_refused(&[(CONTAINER, &agent.url)], "bad ...");
}

#[test]
fn watch_renews_its_keys_and_outlives_a_failed_renewal() {
    let user = User::new();
    let calls = AtomicUsize::new(0);
    let agent = Server::start(move |_| match calls.fetch_add(1, Ordering::Relaxed) {
        0 => Answer::new(200, keys_json("OLD", &in_seconds(12))),
        1 => Answer::new(403, ""),
        _ => Answer::new(200, keys_json("NEW", NEVER)),
    });
    let mut watch = user
        .command(&["watch", RUN, "out", "--interval", "0.1"])
        .env(CONTAINER, &agent.url)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut keys = Vec::new();
    while !keys.contains(&"NEW".to_owned())
        && Instant::now() < deadline
        && watch.try_wait().unwrap().is_none()
    {
        std::thread::sleep(Duration::from_millis(50));
        let requests = user.s3.take();
        keys.extend(requests.iter().map(|request| request.key().to_owned()));
    }
    watch.kill().unwrap();
    let said = String::from_utf8(watch.wait_with_output().unwrap().stderr).unwrap();
    keys.dedup();
    assert!(
        keys.starts_with(&["OLD".into(), "NEW".into()]),
        "{keys:?} {said}"
    );
    assert!(!said.contains("credentials"), "{said}");
    assert_eq!(agent.take().len(), 3);
}

/// The time that is so far ahead, as RFC 3339.
fn in_seconds(seconds: u64) -> String {
    let time = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs()
        + seconds;
    let mut day = time / 86_400;
    let mut year = 1970;
    let mut month = 1;
    loop {
        let len = match month {
            2 if year % 4 == 0 => 29,
            2 => 28,
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < len {
            break;
        }
        day -= len;
        year += month / 12;
        month = month % 12 + 1;
    }
    format!(
        "{year}-{month:02}-{:02}T{:02}:{:02}:{:02}Z",
        day + 1,
        time / 3600 % 24,
        time / 60 % 60,
        time % 60
    )
}
