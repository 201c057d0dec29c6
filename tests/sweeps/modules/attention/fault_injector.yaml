_target_: fault_injector.FaultInjector
name: a
