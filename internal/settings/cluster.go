package settings

import (
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

var (
	validBucket   = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$`)
	validPrefix   = regexp.MustCompile(`^/?([\w-][\w.-]*/?){0,8}$`)
	validNodeName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,62}$`)
	validAddress  = regexp.MustCompile(hostPattern[:strings.LastIndex(hostPattern, "(")] + `:[1-9]\d{0,4}$`)
)

func isServer(text string, schemes ...string) bool {
	u, err := url.Parse(text)
	return err == nil && slices.Contains(schemes, u.Scheme) && validHost.MatchString(u.Host) && strings.TrimSuffix(text, "/") == u.Scheme+"://"+u.Host
}

// checkS3AndCluster checks [s3] and [cluster]. In each, nothing may be set without the setting that turns it on.
func (s *Settings) checkS3AndCluster() error {
	b := s.S3
	c := s.Cluster
	unset := defaults()
	errs := []error{require(b.URL != "" || b == unset.S3, "s3.url must be set, for the rest of [s3] to apply")}
	if b.URL != "" {
		errs = append(errs,
			require(isServer(b.URL, "http", "https"), "s3.url must be a scheme and a host, such as https://s3.example:8333, without the bucket or a login"),
			require(validBucket.MatchString(b.Bucket), "s3.bucket must be the name of a bucket that exists, not %q", b.Bucket),
			require(validPrefix.MatchString(b.Prefix), "s3.prefix must be a path of letters, digits, dots, hyphens and underscores, not %q", b.Prefix),
			require(b.Region != "", "s3.region must not be empty"),
			require((b.AccessKey == "") == (b.SecretKeyFile == ""), "s3.access_key and s3.secret_key_file need each other"),
			require(!b.Role || b.AccessKey == "", "s3.role takes the place of s3.access_key, so set only one"),
			absolute("s3.secret_key_file", b.SecretKeyFile, false), absolute("s3.ca_file", b.CAFile, false),
			between("s3.outage_seconds", b.OutageSeconds, 1, 3600))
	}
	if len(c.Etcd) == 0 {
		c.Etcd = nil
		return s.addLines(append(errs, require(reflect.DeepEqual(c, unset.Cluster), "cluster.etcd must be set, for the rest of [cluster] to apply"))...)
	}
	return s.addLines(append(errs,
		require(b.URL != "", "cluster.etcd needs an [s3] section, through which nodes share snapshots"),
		require(!slices.ContainsFunc(c.Etcd, func(e string) bool { return !isServer(e, "https") }), `cluster.etcd takes URLs such as "https://etcd.internal:2379"; it holds tokens, so TLS is needed`),
		require(validPrefix.MatchString(c.Prefix) && strings.Trim(c.Prefix, "/") != "", "cluster.prefix must be a path such as /agentenv, not %q", c.Prefix),
		require(c.Name == "" || validNodeName.MatchString(c.Name), "cluster.name must be up to 63 lower-case letters, digits, dots, hyphens and underscores, not %q", c.Name),
		require(validAddress.MatchString(c.Address), "cluster.address must be the host and port at which other nodes reach this one, such as 10.0.0.5:8001, not %q", c.Address),
		absolute("cluster.ca_file", c.CAFile, true), absolute("cluster.cert_file", c.CertFile, true), absolute("cluster.key_file", c.KeyFile, true),
		between("cluster.lease_seconds", c.LeaseSeconds, 5, 600))...)
}
