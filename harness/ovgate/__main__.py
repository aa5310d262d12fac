from ovgate.cli.main import main

raise SystemExit(main())
