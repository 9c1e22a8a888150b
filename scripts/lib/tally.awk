# Counts the results that cargo nextest and pytest --verbose print, by tier. With `strict`, the QEMU tier must have run.

function count(outcome,    tier, at) {
    tier = "no tier"
    for (at = 1; at <= tiers; at++) if ($0 ~ "(::|\\[|-)" order[at] "(::|\\]|-)") tier = order[at]
    counts[tier, outcome]++
    if (tier == "qemu" && $0 ~ /SKIPPED/) missing++
}

BEGIN { tiers = split("stand_in stand_in_cube qemu real real_cube", order) }
# nextest repeats its failures after its summary.
/^ +Summary / { is_summary = 1 }
!is_summary && /^ +(PASS|LEAK) \[/ || /^[^ ]+\.py::.* PASSED/ { count("passed"); next }
!is_summary && /^ +(FAIL|SIG[A-Z]+) \[/ || /^[^ ]+\.py::.* (FAILED|ERROR)/ { count("failed"); next }
!is_summary && /^ +SKIP \[/ || /^[^ ]+\.py::.* SKIPPED/ { count("skipped") }

END {
    order[tiers + 1] = "no tier"
    printf "\n%-14s %7s %7s %7s\n", "TIER", "PASSED", "FAILED", "SKIPPED"
    for (at = 1; at <= tiers + 1; at++) {
        tier = order[at]
        printf "%-14s %7d %7d %7d\n", tier, counts[tier, "passed"], counts[tier, "failed"], counts[tier, "skipped"]
    }
    if (strict == 1 && (missing || !counts["qemu", "passed"])) {
        print "the QEMU tier did not run in full, which is a failure in CI"
        exit 1
    }
}
