package fsck

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/daemon"
	"agentenv/internal/guest/envd"
	"agentenv/internal/history"
	"agentenv/internal/records"
	"agentenv/internal/secrets"
	"agentenv/internal/testkit/memnet"
	"agentenv/internal/volumes"
	"agentenv/internal/volumestore"
)

// belongings are the stores that the first fixture lacks.
type belongings struct {
	secrets   *secrets.Store
	volumes   *volumes.Catalog
	files     *volumestore.Client
	histories *history.Store
}

func (f *folder) openBelongings() (b belongings) {
	vault, err := secrets.OpenVault(records.Keep(secrets.KeyringTable(f.db)), Open(f.dir).MasterKeys)
	must(f.T, err)
	b.secrets, err = secrets.Open(records.Keep(secrets.Table(f.db)), vault)
	must(f.T, err)
	b.volumes, err = volumes.Open(records.Keep(volumes.Table(f.db)), func(string) auth.Quota { return auth.Quota{} })
	must(f.T, err, os.MkdirAll(filepath.Join(f.dir, daemon.VolumesDir), 0o700))
	store, err := volumestore.Open(filepath.Join(f.dir, daemon.VolumesDir))
	must(f.T, err)
	service := memnet.Serve(store.Handler())
	b.files = volumestore.NewClientOver(service.Dial)
	f.Cleanup(func() { b.files.Close(); service.Close(); store.Close() })
	b.histories = history.New(history.Config{Dir: filepath.Join(f.dir, "history"), Keep: 200 * 365 * 24 * time.Hour})
	return b
}

func (f *folder) addBelongings(n *notes) {
	b := f.openBelongings()
	_, secretErr := b.secrets.Create("team", "api", "value", map[string]string{"a": "b"}, true)
	v, err := b.volumes.Begin("team", "data", "", 1)
	must(f.T, secretErr, err, b.files.Create(f.Context(), v.ID, 1<<20))
	_, finishErr := b.volumes.Finish(v.ID)
	_, err = b.files.Write(f.Context(), volumestore.Request{Volume: v.ID, Path: "/folder/file", Force: true}, bytes.NewReader(disk))
	must(f.T, finishErr, err)
	n.Volume = v.ID

	command := b.histories.Log("gone", 0).Begin(history.Action{Kind: history.Command, Args: []string{"make"}})
	command.Observe(envd.Event{Data: &envd.Output{Stderr: []byte("failed")}})
	command.Observe(envd.Event{End: &envd.End{Exited: true, ExitCode: 2}})
	b.histories.End(history.Ending{ID: "gone", Team: "team", EndedAt: time.Now(), Reason: "killed"})
}

func (f *folder) expectBelongings(n notes) {
	expectWhole(f, secrets.Table(f.db))
	expectWhole(f, secrets.KeyringTable(f.db))
	expectWhole(f, volumes.Table(f.db))
	b := f.openBelongings()
	secret, err := b.secrets.Get("team", "api")
	must(f.T, err)
	if value, err := b.secrets.Value("team", secret.Random); value != "value" {
		f.Errorf("the secret is %q: %v", value, err)
	}
	content, _, err := b.files.Read(f.Context(), volumestore.Request{Volume: n.Volume, Path: "/folder/file"})
	must(f.T, err)
	defer content.Close()
	if got, err := io.ReadAll(content); !bytes.Equal(got, disk) {
		f.Errorf("the volume's file differs: %v", err)
	}
	files, err := b.histories.Read(history.Part{Sandbox: "gone"}, true)
	must(f.T, err)
	entry, ending := history.Fold([]history.Piece{{Content: files[0]}})[0], b.histories.Ending("gone")
	if entry.Args[0] != "make" || string(entry.Output.From(0)[0].Data) != "failed" || *entry.End.ExitCode != 2 || ending.Reason != "killed" {
		f.Errorf("the history has %+v and %+v", entry, ending)
	}
}
