//! Checksums, which a bucket with Object Lock demands of every upload.

use crate::mock::Request;
use crate::support::outcome;
use crate::{KEYS, User};

/// The requests that write a file of one part, and a file of two.
fn writes(user: &User, variables: &[(&str, &str)]) -> Vec<Request> {
    for len in [1, 1_500_000] {
        let values = vec![1.0; len];
        let tensor = ("w", &[len as u64][..], &values[..]);
        user.home.write_tensors("in.safetensors", &[tensor]);
        let mut command = user.command(&["convert", "in.safetensors", "s3://bucket/w.safetensors"]);
        let said = outcome(command.envs(KEYS).envs(variables.iter().copied()));
        assert_eq!(said.status, Some(0), "{}", said.stderr);
    }
    let mut requests = user.s3.take();
    requests.retain(|request| ["PUT", "POST"].contains(&request.method.as_str()));
    let is_second_part = |request: &Request| request.target.contains("partNumber=2");
    assert!(requests.iter().any(is_second_part));
    requests
}

#[test]
fn every_object_and_every_part_has_a_checksum() {
    for request in writes(&User::new(), &[]) {
        let target = &request.target;
        if request.method == "PUT" {
            assert_eq!(request.header("x-amz-checksum-sha256").len(), 44);
        } else if target.contains("uploadId") {
            let parts = String::from_utf8(request.body).unwrap();
            assert_eq!(parts.matches("<ChecksumSHA256>").count(), 2, "{parts}");
        } else {
            assert_eq!(request.header("x-amz-checksum-algorithm"), "SHA256");
        }
    }
}

#[test]
fn checksums_can_be_turned_off_for_a_server_that_refuses_them() {
    let user = User::new();
    let by_variable = [("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")];
    let mut requests = writes(&user, &by_variable);
    user.config("[default]\nrequest_checksum_calculation = WHEN_REQUIRED\n");
    requests.extend(writes(&user, &[]));
    for request in requests {
        assert_eq!(request.header("x-amz-checksum-sha256"), "");
        assert_eq!(request.header("x-amz-checksum-algorithm"), "");
    }
}
