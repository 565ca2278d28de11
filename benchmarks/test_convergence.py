"""`auto` has converged on stereo if four times the steps add under 3% of error.

It was tuned on the same crops of scenes 2, 3, 5, 8, 11, 17 and 19.
"""


def test_anynet(benchmark, load_grid, run_job, record_row):
    grid = load_grid("stereo", "anynet", 4, attacks=[{"use": "auto", "eps": "1/255"}])
    grid["datasets"] = [{"use": "kitti_crops.py:kitti_crops", "root": grid["datasets"][0]["root"]}]
    default = benchmark.pedantic(
        run_job, ("harness_runs.measure_dense_attacks", grid | {"step_factor": 1})
    )
    longer = run_job("harness_runs.measure_dense_attacks", grid | {"step_factor": 4})
    for step_factor, result in ((1, default), (4, longer)):
        record_row(step_factor=step_factor, **result)
    assert longer["auto epe"] < 1.03 * default["auto epe"]
