from moorage_agent.cli import main

main()
