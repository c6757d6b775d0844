package service_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
	"agentenv/vmunit/network"
)

func addVolume(c *testkit.Client, name string, sizeMiB int) httpapi.Volume {
	return testkit.As[httpapi.Volume](c.Do("POST", "/volumes", testkit.Object{"name": name, "sizeMB": sizeMiB}).Expect(http.StatusCreated))
}

func file(h *testkit.Host, v httpapi.Volume, method string, body any) testkit.Reply {
	return h.WithKey("none").With("Authorization", "Bearer "+v.Token).Do(method, "/volumecontent/"+v.VolumeID+"/file?path=/f&force=true", body)
}

var mountingData = testkit.Object{"volumeMounts": []httpapi.VolumeMount{{Name: "data", Path: "/data"}}}

// nfsAnswers makes NFS's empty call from a guest to its first volume.
func nfsAnswers(s *testkit.Site, box *testkit.Sandbox) bool {
	conn, err := box.VM().Gateway[network.FirstVolumePort].Dial(s.T.Context())
	s.Must(err)
	defer conn.Close()
	const lastFragment, id, nfs = 1 << 31, 7, 100003
	_ = binary.Write(conn, binary.BigEndian, [11]uint32{lastFragment | 40, id, 0, 2, nfs, 3})
	answer := make([]byte, 8)
	_, err = io.ReadFull(conn, answer)
	return err == nil && answer[7] == id
}

func filesOn(h *testkit.Host) int {
	list, err := h.Node.Volumes.List(h.T.Context())
	h.Must(err)
	return len(list)
}

func TestAVolumeIsItsTeamsAndItsTokenFollowsTheKey(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		red, blue := h.NewTeam("red", auth.Quota{}), h.NewTeam("blue", auth.Quota{})
		v, theirs := addVolume(red, "data", 0), addVolume(blue, "other", 0)
		red.Do("POST", "/volumes", `{"name":"data"}`).Expect(http.StatusBadRequest, "already")
		red.Do("POST", "/volumes", `{"name":"../x"}`).Expect(http.StatusBadRequest, "letters")
		red.Do("GET", "/volumes/data", nil).Expect(http.StatusNotFound)
		file(h, v, "PUT", "hello").Expect(http.StatusCreated)
		for _, method := range []string{"GET", "PATCH", "DELETE"} {
			blue.Do(method, "/volumes/"+v.VolumeID, `{"sizeMB":5}`).Expect(http.StatusNotFound)
		}
		blue.TryCreate(mountingData).Expect(http.StatusBadRequest, "not found")
		file(h, httpapi.Volume{VolumeID: v.VolumeID, Token: theirs.Token}, "GET", nil).Expect(http.StatusUnauthorized)
		file(h, httpapi.Volume{VolumeID: v.VolumeID}, "GET", nil).Expect(http.StatusUnauthorized)

		key := testkit.As[httpapi.NewKey](h.Do("POST", "/api-keys", testkit.Object{"team": "red", "role": auth.ReadOnly}))
		limited := testkit.As[httpapi.Volume](h.WithKey(key.Secret).Do("GET", "/volumes/"+v.VolumeID, nil))
		file(h, limited, "GET", nil).Expect(http.StatusOK, "hello")
		file(h, limited, "PUT", "x").Expect(http.StatusForbidden)
		h.Do("DELETE", "/api-keys/"+key.ID, nil).Expect(http.StatusNoContent)
		file(h, limited, "GET", nil).Expect(http.StatusUnauthorized)

		h.Do("DELETE", "/teams/red", nil).Expect(http.StatusNoContent)
		s.Pass(10 * time.Second)
		s.Equal(filesOn(h), 1)
	})
}

func TestVolumesStayWithinTheirTeamsQuota(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		red := h.NewTeam("red", auth.Quota{VolumeMiB: 10})
		v := addVolume(red, "a", 1)
		red.Do("POST", "/volumes", `{"name":"b","sizeMB":10}`).Expect(http.StatusForbidden, "quota")
		large := string(make([]byte, 2<<20))
		file(h, v, "PUT", large).Expect(http.StatusInsufficientStorage)
		s.Pass(time.Second) // net/http lingers on a connection whose body it has not read
		red.Do("PATCH", "/volumes/"+v.VolumeID, `{"sizeMB":11}`).Expect(http.StatusForbidden, "quota")
		red.Do("PATCH", "/volumes/"+v.VolumeID, `{"sizeMB":10}`).Expect(http.StatusOK)
		file(h, v, "PUT", large).Expect(http.StatusCreated)
		red.Do("DELETE", "/volumes/"+v.VolumeID, nil).Expect(http.StatusNoContent)
		s.Equal(filesOn(h), 0)
		// A create that names no size gets what is left, if that is less than the default.
		addVolume(red, "b", 3)
		s.Equal(addVolume(red, "a", 0).SizeMB, 7)
	})
}

func TestAGuestIsAnsweredAfterItsVolumeIsDeleted(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		v := addVolume(h.Client, "data", 0)
		box := h.Create(mountingData)
		h.Do("DELETE", "/volumes/"+v.VolumeID, nil).Expect(http.StatusNoContent)
		s.Equal(nfsAnswers(s, box), true) // its kernel would otherwise try again for ever
	})
}

func TestAMountOutlastsForksPausesAndRestartsButNotItsVolume(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		v := addVolume(h.Client, "data", 0)
		box := h.Create(mountingData).Fork(1)[0]
		s.Equal(box.Get().VolumeMounts, []httpapi.VolumeMount{{Name: "data", Path: "/data"}})
		box.Pause()
		box.Resume()
		h.Restart()
		s.Pass(time.Second)
		s.Equal(nfsAnswers(s, box), true)
		s.Equal(len(h.Create(testkit.Object{"templateID": box.Snapshot("saved")}).VM().Volumes), 0)

		box.Pause()
		h.Do("DELETE", "/volumes/"+v.VolumeID, nil).Expect(http.StatusNoContent)
		addVolume(h.Client, "data", 0)
		box.Resume()
		s.Equal(len(box.VM().Volumes), 0)
	})
}

func TestAnInterruptedCreateLeavesNoVolume(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		v, err := h.Node.VolumeService.Begin(auth.DefaultTeam, "data", "", 1)
		s.Must(err)
		s.Must(h.Node.Volumes.Create(s.T.Context(), v.ID, 1<<20))
		h.Restart()
		addVolume(h.Client, "data", 0)
		s.Pass(6 * time.Minute)
		s.Equal(filesOn(h), 1)
		s.Equal(len(h.Node.VolumeService.All()), 1)
	})
}

func TestAVolumeIsReachedFromEveryNodeWhileItsOwnIsThere(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		a, b := s.AddNode("a"), s.AddHost(testkit.WithBucket)
		v := addVolume(b.Client, "data", 0)
		file(b, v, "PUT", "hello").Expect(http.StatusCreated)
		b.Configure(testkit.WithBucket, testkit.NodeSettings("b"))
		b.Restart()
		s.Pass(2 * time.Second)
		doomed := v
		for i := 0; doomed.VolumeID == v.VolumeID || doomed.Node != "b"; i++ {
			doomed = addVolume(a.Client, fmt.Sprint("v", i), 0)
		}
		a.Do("GET", "/volumes/"+v.VolumeID, nil).Expect(http.StatusOK, `"node":"b"`, "usedBytes")
		a.Do("PATCH", "/volumes/"+v.VolumeID, `{"sizeMB":5}`).Expect(http.StatusOK)
		file(a, v, "GET", nil).Expect(http.StatusOK, "hello")
		box := a.Create(mountingData)
		for box.Get().Node != "a" {
			box = a.Create(mountingData)
		}
		s.Equal(nfsAnswers(s, box), true)

		b.Isolate(true)
		s.Pass(2 * testkit.Lease)
		file(a, v, "GET", nil).Expect(http.StatusServiceUnavailable, "node b")
		a.TryCreate(mountingData).Expect(http.StatusServiceUnavailable, "node b")
		s.Equal(nfsAnswers(s, box), false)
		a.Do("DELETE", "/volumes/"+doomed.VolumeID, nil).Expect(http.StatusNoContent)
		s.Equal(filesOn(b), 2)

		b.Isolate(false)
		s.Pass(3 * testkit.Lease)
		s.Equal(nfsAnswers(s, box), true)
		s.Equal(filesOn(b), 1)
	})
}
