from rcp._cli import main

main()
