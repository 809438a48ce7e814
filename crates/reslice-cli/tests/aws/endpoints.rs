//! Where requests go.

use crate::mock::{Answer, Server};
use crate::{User, with_keys};

const NO_ENDPOINT: (&str, &str) = ("AWS_ENDPOINT_URL_S3", "");

#[test]
fn endpoints_come_in_the_order_of_aws() {
    let user = User::new();
    let url = &user.s3.url;
    let general = format!("{url}/general");
    let specific = format!("{url}/specific");
    let goes_to = |variables: &[(&str, &str)], place: &str| {
        let target = user.listing(&with_keys(variables)).target;
        assert!(target.starts_with(&format!("/{place}/bucket?")), "{target}");
    };
    let profile = format!("[default]\nendpoint_url = {url}/profile\n");
    user.config(&profile);
    goes_to(&[NO_ENDPOINT], "profile");
    user.config(&format!(
        "{profile}services = lab\n[services lab]\nsts =\n  endpoint_url = {url}/sts\ns3 =\n  endpoint_url = {url}/services\n"
    ));
    goes_to(&[NO_ENDPOINT], "services");
    goes_to(&[NO_ENDPOINT, ("AWS_ENDPOINT_URL", &general)], "general");
    let both = [
        ("AWS_ENDPOINT_URL_S3", specific.as_str()),
        ("AWS_ENDPOINT_URL", &general),
    ];
    goes_to(&both, "specific");
}

#[test]
fn configured_endpoints_can_be_ignored() {
    let user = User::new();
    let goes_to_amazon = |variables: &[(&str, &str)]| {
        user.is_refused(&with_keys(variables), "Amazon S3 in eu-west-1");
        assert!(user.s3.take().is_empty());
        let target = &user.elsewhere.take()[0].target;
        assert_eq!(target, "s3.eu-west-1.amazonaws.com:443");
    };
    user.config("[default]\nregion = eu-west-1\n");
    goes_to_amazon(&[("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")]);
    user.config("[default]\nregion = eu-west-1\nignore_configured_endpoint_urls = true\n");
    goes_to_amazon(&[]);
}

#[test]
fn the_region_comes_from_the_variables_and_the_profile_but_never_from_ec2() {
    let user = User::new();
    let signs_for = |variables: &[(&str, &str)], region: &str| {
        let listing = user.listing(&with_keys(variables));
        let signature = listing.header("authorization");
        assert!(signature.contains(&format!("/{region}/s3/")), "{signature}");
    };
    signs_for(&[], "us-east-1");
    signs_for(&[("AWS_EC2_METADATA_DISABLED", "false")], "us-east-1");
    user.config("[default]\nregion = profile\n");
    signs_for(&[("AWS_REGION", ""), ("AWS_PROFILE", "")], "profile");
    signs_for(&[("AWS_DEFAULT_REGION", "second")], "second");
    let both = [("AWS_DEFAULT_REGION", "second"), ("AWS_REGION", "first")];
    signs_for(&both, "first");
}

#[test]
fn a_file_is_read_as_users_save_it() {
    let user = User::new();
    let url = &user.s3.url;
    let clean = format!(
        "[default]\nservices = lab\naws_access_key_id = FILE\naws_secret_access_key = s\n\
         [services lab]\ns3 =\n  # ours\n  endpoint_url = {url}\n"
    );
    let marked = format!("\u{feff}{}", clean.replace('\n', " \r\n"));
    let indented = clean.replace('\n', "\n\t");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [marked.into_bytes(), indented.into_bytes(), utf16] {
        user.home.write("elsewhere", bytes);
        let variables = [NO_ENDPOINT, ("AWS_CONFIG_FILE", "~/elsewhere")];
        assert_eq!(user.listing(&variables).key(), "FILE");
    }
}

#[test]
fn settings_that_cannot_work_are_named_and_send_nothing() {
    let user = User::new();
    user.home.write(
        "bad.pem",
        "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n",
    );
    for (name, value, cause) in [
        ("AWS_ENDPOINT_URL_S3", "localhost:9000", "http://HOST:PORT"),
        ("AWS_REGION", "eu west", "AWS_REGION"),
        ("AWS_ACCESS_KEY_ID", "a\nb", "AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "", "only one of"),
        ("AWS_SKIP_SIGNATURE", "maybe", "true or false"),
        ("AWS_CA_BUNDLE", "absent.pem", "absent.pem"),
        ("AWS_CA_BUNDLE", "bad.pem", "bad.pem"),
    ] {
        user.is_refused(&with_keys(&[(name, value)]), cause);
    }
    for (config, cause) in [
        ("[default]\n\nhush\n", ".aws/config on line 3"),
        ("[default]\nservices = typo\n", "[services typo]"),
        ("[default]\ns3 =\n addressing_style = host\n", "is host"),
    ] {
        user.config(config);
        user.is_refused(&with_keys(&[NO_ENDPOINT]), cause);
    }
    assert!(user.s3.take().is_empty() && user.elsewhere.take().is_empty());
}

#[test]
fn virtual_hosting_puts_the_bucket_in_the_host_name() {
    let user = User::new();
    // The mock is the proxy too, so the name needs no resolver.
    let named = [
        ("AWS_ENDPOINT_URL_S3", "http://store.test:9000/"),
        ("HTTP_PROXY", &user.s3.url),
    ];
    let by_variable = [("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")];
    let goes_to = |variables: &[(&str, &str)], start: &str| {
        let target = user.listing(&with_keys(variables)).target;
        assert!(target.starts_with(start), "{target}");
    };
    let named_by_variable = [&named[..], &by_variable].concat();
    goes_to(&named, "http://store.test:9000/bucket?");
    goes_to(&named_by_variable, "http://bucket.store.test:9000/?");
    // An IP address has no room for the bucket.
    goes_to(&by_variable, "/bucket?");
    user.config("[default]\ns3 =\n  max_concurrent_requests = 4\n  addressing_style = virtual\n");
    goes_to(&named, "http://bucket.store.test:9000/?");
    goes_to(&[], "/bucket?");

    let doubtful = [
        ("AWS_ENDPOINT_URL_S3", "http://bucket.test"),
        by_variable[0],
    ];
    user.is_refused(&with_keys(&doubtful), "begins with it already");
}

#[test]
fn a_list_of_buckets_is_not_taken_for_an_empty_run() {
    let user = User::of(Server::start(|request| {
        if request.is_listing() {
            Answer::new(200, "<ListAllMyBucketsResult></ListAllMyBucketsResult>")
        } else {
            Answer::new(404, "")
        }
    }));
    user.is_refused(&with_keys(&[]), "addressing_style");
}
