// Package bucket keeps files in an S3-compatible store, compressed and under the hashes of their parts.
package bucket

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"golang.org/x/sync/semaphore"

	"agentenv/internal/localrpc"
)

const (
	// CallLimit bounds a call for one small object.
	CallLimit = 15 * time.Second
	// maxUploads bounds the chunks that are on their way, and so the memory and CPU of all uploads together.
	maxUploads = 16
)

// Config names a bucket. The zero Config is none.
type Config struct {
	URL       string `json:"url,omitempty"`
	Bucket    string `json:"bucket,omitempty"`
	Prefix    string `json:"prefix,omitempty"`
	Region    string `json:"region,omitempty"`
	AccessKey string `json:"accessKey,omitempty"`
	SecretKey string `json:"secretKey,omitempty"`
	// Role takes the keys from the host's AWS role, through the metadata service at RoleEndpoint or its usual place.
	Role         bool   `json:"role,omitempty"`
	RoleEndpoint string `json:"roleEndpoint,omitempty"`
	// CAs has certificates in PEM to trust besides the system's.
	CAs string `json:"cas,omitempty"`
	// Outage is how long a guest's read waits for it.
	Outage time.Duration `json:"outage,omitempty"`
}

// Bucket is the part of one below a prefix.
type Bucket struct {
	client       *minio.Client
	name, prefix string
	uploads      *semaphore.Weighted
}

// Open makes no call. It returns nil for the zero Config.
func Open(c Config) (*Bucket, error) {
	if c.URL == "" {
		return nil, nil
	}
	roots, _ := x509.SystemCertPool()
	roots = cmp.Or(roots, x509.NewCertPool())
	if c.CAs != "" && !roots.AppendCertsFromPEM([]byte(c.CAs)) {
		return nil, errors.New("s3.ca_file has no certificate in PEM")
	}
	return OpenOver(c, &http.Transport{
		DialContext: (&net.Dialer{Timeout: 3 * time.Second}).DialContext, TLSClientConfig: &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout: CallLimit, ResponseHeaderTimeout: CallLimit, MaxIdleConnsPerHost: 2 * maxUploads, IdleConnTimeout: time.Minute, DisableCompression: true,
	})
}

// OpenOver is like Open, with a transport of the caller's.
func OpenOver(c Config, transport http.RoundTripper) (*Bucket, error) {
	endpoint, err := url.Parse(c.URL)
	if err != nil {
		return nil, err
	}
	keys := credentials.NewStaticV4(c.AccessKey, c.SecretKey, "")
	if c.Role {
		keys = credentials.New(&credentials.IAM{Endpoint: c.RoleEndpoint})
	}
	client, err := minio.New(endpoint.Host, &minio.Options{Creds: keys, Secure: endpoint.Scheme == "https", Region: c.Region, MaxRetries: 2, Transport: transport})
	return &Bucket{client, c.Bucket, strings.TrimPrefix(strings.Trim(c.Prefix, "/")+"/", "/"), semaphore.NewWeighted(maxUploads)}, err
}

// explain tells a missing object from every other failure, which an operator or time has to mend.
func (b *Bucket) explain(key string, err error) error {
	if err == nil {
		return nil
	}
	if minio.ToErrorResponse(err).Code == minio.NoSuchKey {
		return localrpc.NotFound("the bucket %s has no object %s", b.name, b.prefix+key)
	}
	return localrpc.Outage("the bucket %s cannot be used: %v", b.name, err)
}

// CopyTo writes an object's content to w.
func (b *Bucket) CopyTo(ctx context.Context, w io.Writer, key string) error {
	body, _, _, err := minio.Core{Client: b.client}.GetObject(ctx, b.name, b.prefix+key, minio.GetObjectOptions{})
	if err == nil {
		defer body.Close()
		_, err = io.Copy(w, body)
	}
	return b.explain(key, err)
}

// Get returns a small object.
func (b *Bucket) Get(ctx context.Context, key string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, CallLimit)
	defer cancel()
	content := &capped{room: 2 * ChunkSize}
	err := b.CopyTo(ctx, content, key)
	return content.data, err
}

type capped struct {
	data []byte
	room int
}

func (c *capped) Write(p []byte) (int, error) {
	if c.room -= len(p); c.room < 0 {
		return 0, errors.New("an object is larger than any that agentenv writes")
	}
	c.data = append(c.data, p...)
	return len(p), nil
}

// CopyFrom stores an object of any size.
func (b *Bucket) CopyFrom(ctx context.Context, key string, content io.Reader, size int64) error {
	// The MD5 lets the store refuse what was damaged on the way.
	_, err := b.client.PutObject(ctx, b.name, b.prefix+key, content, size, minio.PutObjectOptions{SendContentMd5: true, DisableContentSha256: true})
	return b.explain(key, err)
}

// Put stores a small object.
func (b *Bucket) Put(ctx context.Context, key string, content []byte) error {
	ctx, cancel := context.WithTimeout(ctx, CallLimit)
	defer cancel()
	return b.CopyFrom(ctx, key, bytes.NewReader(content), int64(len(content)))
}

func (b *Bucket) has(ctx context.Context, key string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, CallLimit)
	defer cancel()
	_, err := b.client.StatObject(ctx, b.name, b.prefix+key, minio.StatObjectOptions{})
	if err = b.explain(key, err); errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// Remove deletes an object, which need not exist.
func (b *Bucket) Remove(ctx context.Context, key string) error {
	ctx, cancel := context.WithTimeout(ctx, CallLimit)
	defer cancel()
	return b.explain(key, b.client.RemoveObject(ctx, b.name, b.prefix+key, minio.RemoveObjectOptions{}))
}

// List visits the objects whose keys start with a folder.
func (b *Bucket) List(ctx context.Context, folder string, visit func(key string, written time.Time)) error {
	for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.prefix + folder, Recursive: true}) {
		if object.Err != nil {
			return b.explain(folder, object.Err)
		}
		visit(strings.TrimPrefix(object.Key, b.prefix), object.LastModified)
	}
	return ctx.Err()
}
