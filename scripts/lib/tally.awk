# Counts the results that cargo test and pytest --verbose print, by tier. With `strict`, the QEMU tier must have run.

function count(name, outcome,    tier, at) {
    tier = "no tier"
    for (at = 1; at <= tiers; at++) if (name ~ "(::|\\[|-)" order[at] "(::|\\]|-)") tier = order[at]
    counts[tier, outcome]++
    if (tier == "qemu" && outcome == "ignored" && $0 ~ /no qemu|no Linux|cannot run qemu|SKIPPED/) missing++
}

BEGIN { tiers = split("stand_in stand_in_cube qemu real real_cube", order) }
/^test .* \.\.\. ok$/ || /^[^ ]+\.py::.* PASSED/ { count(/^test / ? $2 : $0, "passed"); next }
/^test .* \.\.\. FAILED/ || /^[^ ]+\.py::.* (FAILED|ERROR)/ { count(/^test / ? $2 : $0, "failed"); next }
/^test .* \.\.\. ignored/ || /^[^ ]+\.py::.* SKIPPED/ { count(/^test / ? $2 : $0, "ignored") }

END {
    order[tiers + 1] = "no tier"
    printf "\n%-14s %7s %7s %7s\n", "TIER", "PASSED", "FAILED", "IGNORED"
    for (at = 1; at <= tiers + 1; at++) {
        tier = order[at]
        printf "%-14s %7d %7d %7d\n", tier, counts[tier, "passed"], counts[tier, "failed"], counts[tier, "ignored"]
    }
    if (strict == 1 && (missing || !counts["qemu", "passed"])) {
        print "the QEMU tier did not run in full, which is a failure in CI"
        exit 1
    }
}
