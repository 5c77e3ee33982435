from benchmarks.speed import rows, tables

MACHINE = {"hardware": "a test", "versions": {}, "wall_seconds": 1, "other_cores": 0.0}


def make_measurements(**seconds):
    return {name: {"seconds": [value], "macs": 100} for name, value in seconds.items()}


def test_training_comparison_uses_throughput_and_matching_baseline():
    timed = make_measurements(
        plain=0.005, extra_layers=0.008, d3_critic_off=0.01, d3=0.02, d3_recipe=0.00625, pytorch=0.011
    )
    timed["d3"]["macs"] = 200
    off, on, recipe, pytorch = tables.list_comparisons(
        {"train-resnet20": {"network": "resnet20", "figures": timed}}
    )
    assert (off.measured, off.result) == ("100 images/s", "0.800× the speed")
    assert (on.baseline, on.result, on.mac_ratio) == ("`plain`: 200 images/s", "0.250× the speed", "0.500×")
    assert recipe.workload.endswith("our recipe") and recipe.result == "0.800× the speed"
    assert pytorch.result == "1.10× the speed"


def test_one_image_comparison_uses_latency_and_batched_baseline_for_packs():
    timed = make_measurements(extra_layers=1, d3=2.5, d3_packed=0.6, extra_layers_batch3=0.5)
    comparisons = tables.list_comparisons({"one-image": {"network": "resnet56", "figures": timed}})
    assert [comparison.result for comparison in comparisons] == ["2.50× the time", "1.20× the time"]


def test_page_qualifies_encryption_comparison_and_busy_machine():
    sizes = {"request_bytes": 1000, "reply_bytes": 100, "setup_bytes": 0, "rounds": 1}
    timed = make_measurements(renn=0.002, masked=0.003, tenseal=1.5)
    timed["renn"] |= sizes | {"correct": 800, "images": 1000}
    timed["masked"] |= sizes | {"correct": 810, "images": 1000}
    timed["tenseal"] |= sizes | {"correct": 9, "images": 12}
    row = MACHINE | {
        "d": 3,
        "training": {"images": 5400, "epochs": 1},
        "unencrypted": {"correct": 810, "images": 1000, "same_answers": 11},
        "figures": timed,
    }
    page = rows.render_page({"tenseal": row})
    assert "| Times as fast as TenSEAL | 750× | 500× | |" in page
    assert "far stronger" in page and "rests on only 12 images" in page
    assert "unreliable" not in page
    assert "unreliable" in rows.render_page({"tenseal": row | {"other_cores": 0.8}})
