import threading


def test_two_sweeps_share_the_work_and_a_killed_sweep_releases_its_claim(sweep_harness, capsys):
    sweep = ["-m", "attention.name=a,b", "seed=0,1"]
    pause_file = sweep_harness.inject_fault("a", "pause", epoch=2)
    first = sweep_harness.start_process(*sweep)
    sweep_harness.wait_for_epoch("a", 2, first)
    pause_file.write_text("continue")  # only the first sweep stays paused

    paused_run_pids = set()

    def kill_first_sweep_after_other_runs():
        try:
            sweep_harness.wait_until(lambda: len(sweep_harness.store.list_runs()) == 3)
            paused_run_pids.update(pid for seed, _, pid in sweep_harness.read_steps("a") if seed == 0)
        finally:
            first.kill()

    threading.Thread(target=kill_first_sweep_after_other_runs, daemon=True).start()
    assert sweep_harness.run_train(*sweep) == 0
    assert paused_run_pids == {first.pid}
    assert "attention.name=a seed=0 resumes after epoch 1" in capsys.readouterr().err
    assert (
        sweep_harness.count_completed_epochs("a") == sweep_harness.count_completed_epochs("b") == {2: 2, 3: 2}
    )
    assert len(sweep_harness.store.list_runs()) == 4
