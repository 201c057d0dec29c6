# Arguments of Lightning's Trainer. None of them can change a result.
profiler: null                # simple, advanced or pytorch; its report is printed after each run
detect_anomaly: false         # name the operation that produces a NaN; slow
enable_model_summary: false
enable_progress_bar: false    # Lightning's bar, beside rsablate's
log_every_n_steps: 50         # for values that a callback logs at each step
