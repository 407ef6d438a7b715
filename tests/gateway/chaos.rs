//! A short run of the chaos benchmark.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn nothing_is_lost_repeated_or_paid_for_twice() {
    let toll = chaos(1, 400, None).await;
    assert!(
        toll.kills > 3 && toll.resumes > 20.0 && toll.retries > 5.0 && toll.hang_ups > 10 && toll.reloads > 10,
        "{toll:?}"
    );
    toll.assert_none();
}

#[tokio::test(start_paused = true)]
async fn nor_across_handoffs() {
    for protocol in Protocol::ALL {
        let toll = chaos(1, 600, Some(protocol)).await;
        assert!(toll.kills > 3 && toll.resumes > 20.0 && toll.handoffs > 200.0, "{toll:?}");
        toll.assert_none();
    }
}
