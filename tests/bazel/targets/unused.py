def never_imported():
    return "no rank imports this file"
