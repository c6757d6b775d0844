package archive_test

import (
	"net/http"
	"os"
	"testing"
	"time"

	"agentenv/internal/testkit"
)

func TestAHostUploadsWhatItCannotMakeAgainAndSweepsTheRest(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost(`s3 = { url = "http://s3.test", bucket = "test", max_local_size = "1" }`)
		collect := func() int {
			s.Pass(10 * time.Second)
			h.Do("POST", "/gc", nil).Expect(http.StatusNoContent)
			return s.S3.Count()
		}
		before, box := collect(), h.Create()
		s.S3.Down.Store(true)
		box.Pause()
		s.Pass(time.Minute)
		s.Equal(*box.Get().Uploaded, false)
		s.S3.Down.Store(false)
		s.Equal([]bool{collect() > before, *box.Get().Uploaded}, []bool{true, true})
		local, _ := os.ReadDir(h.Settings.Data("snapshots", "layers"))
		s.Equal(len(local), 0)
		h.Restart()
		box.Kill()
		s.Equal(collect(), before)
	})
}

func TestASecondHostCannotUseTheSameBucket(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		s.AddHost(testkit.WithBucket)
		s.Pass(10 * time.Second)
		s.AddHost(testkit.WithBucket).Do("POST", "/gc", nil).Expect(http.StatusServiceUnavailable, "in use by another server")
	})
}
