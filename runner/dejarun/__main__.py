from dejarun.cli import main

main()
