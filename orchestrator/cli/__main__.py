from counterfoil.orchestrator.cli import main

main()
