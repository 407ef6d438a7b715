//! Hands libFuzzer's inputs to the check that `FUZZ_TARGET` names.

#![no_main]

use std::{env, sync::LazyLock};

use sluicegate::testing::fuzz::{FuzzTarget, TARGETS};

static CHECK: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let wanted = env::var("FUZZ_TARGET").unwrap_or_default();
    let target = TARGETS.into_iter().find(|(name, _)| *name == wanted);
    target.expect("FUZZ_TARGET should name a folder of fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&CHECK), |input: &[u8]| CHECK(input));
