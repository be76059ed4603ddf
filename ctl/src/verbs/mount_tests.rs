use super::*;

#[test]
fn a_pods_mount_is_undone_only_when_it_is_named() {
    type Case<'a> = (&'a str, &'a [&'a str], Option<&'a str>, &'a [&'a str], Option<&'a str>);
    // Staged at, published at, and asked for; then what is unpublished and unstaged.
    let cases: [Case; 8] = [
        ("", &["/plugins/kubernetes.io/csi/pod"], None, &[], Some("")),
        ("/s", &[], None, &[], Some("/s")),
        ("/s", &[], Some("/s"), &[], Some("/s")),
        ("/s", &["/pod"], None, &[], Some("/s")),
        ("/s", &["/pod"], Some("/pod"), &["/pod"], None),
        ("", &["/a", "/b"], None, &["/a", "/b"], Some("")),
        ("", &["/a", "/b"], Some("/a"), &["/a"], None),
        ("", &["/a"], Some("/a"), &["/a"], Some("")),
    ];
    for (staged, targets, asked, unpublish, unstage) in cases {
        let publication =
            |&path: &&str| v1::Publication { path: path.into(), ..Default::default() };
        let publications = targets.iter().map(publication).collect();
        let staging = v1::Staging { path: staged.into(), publications, ..Default::default() };
        let plan = Teardown::plan(Some(&staging), asked.map(String::from));
        assert_eq!(plan.unpublish, unpublish, "{staged} {targets:?} {asked:?}");
        assert_eq!(plan.unstage.as_deref(), unstage, "{staged} {targets:?} {asked:?}");
    }
}

#[test]
fn only_a_plain_name_becomes_the_default_folder() {
    let cases = [("db.1", "db.1"), ("", "id"), ("..", "id"), ("a/b", "id"), ("a b", "id")];
    for (name, folder) in cases {
        let volume = v1::Volume { id: "id".into(), name: name.into(), ..Default::default() };
        assert_eq!(default_path(&volume), Path::new(DEFAULT_FOLDER).join(folder), "{name}");
    }
}
