package imagecache

import (
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/imagecache/bounded"
)

const (
	// maxOpenWeight bounds the indexes kept in memory, counted in extents, to a few hundred MiB.
	maxOpenWeight = 4 << 20
	// deviceWeight is what an open device weighs besides its extents.
	deviceWeight = 1024
)

// devices opens images for reading, and keeps the most recently used ones open.
type devices struct {
	folders folders
	logins  logins
	fetcher *spanFetcher
	chunks  *chunkReader
	opening singleflight.Group

	mu   sync.Mutex
	byID map[string]*device
}

func newDevices(folders folders, logins logins, fetcher *spanFetcher, chunks *chunkReader) *devices {
	return &devices{folders: folders, logins: logins, fetcher: fetcher, chunks: chunks, byID: map[string]*device{}}
}

func (ds *devices) get(id string) (*device, error) {
	ds.mu.Lock()
	d := ds.byID[id]
	if d != nil {
		d.used = time.Now()
	}
	ds.mu.Unlock()
	if d != nil {
		return d, nil
	}
	opened, err, _ := ds.opening.Do(id, func() (any, error) {
		d, err := ds.open(ds.folders.of(id), id)
		if err == nil {
			ds.keep(id, d)
		}
		return d, err
	})
	return opened.(*device), err
}

// keep adds a device, and drops the least recently used others while all together weigh too much.
func (ds *devices) keep(id string, d *device) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d.used = time.Now()
	ds.byID[id] = d
	for {
		weight, oldest := 0, id
		for other, open := range ds.byID {
			weight += deviceWeight + len(open.extents)
			if open.used.Before(ds.byID[oldest].used) {
				oldest = other
			}
		}
		if weight <= maxOpenWeight || oldest == id {
			return
		}
		delete(ds.byID, oldest)
	}
}

// drop makes the next read of an image open its files again.
func (ds *devices) drop(id string) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	delete(ds.byID, id)
}

func (ds *devices) open(folder *bounded.Folder, id string) (*device, error) {
	index, err := readIndex(folder, id)
	if err != nil {
		return nil, err
	}
	d := new(device)
	if d.metadata, err = openBlob(folder, imageStem(id)); err != nil {
		return nil, err
	}
	if err := readDocument(folder.Path(imageStem(id)+extentsSuffix), &d.extents); err != nil {
		return nil, err
	}
	if index.Image.Origin == "" {
		d.layers, err = ds.openImportedLayers(folder, index)
	} else {
		d.layers, err = ds.openRemoteLayers(index)
	}
	if err != nil {
		return nil, err
	}
	return d, d.check()
}

func (ds *devices) openImportedLayers(folder *bounded.Folder, index imageIndex) (layers []content, err error) {
	for _, key := range index.Layers {
		layer, err := openBlob(folder, layerStem(key))
		if err != nil {
			return nil, err
		}
		layer.readBucket = ds.chunks.read
		layers = append(layers, layer)
	}
	return layers, nil
}

func (ds *devices) openRemoteLayers(index imageIndex) (layers []content, err error) {
	repo, err := ds.logins.repositoryOf(index.Image)
	if err != nil {
		return nil, err
	}
	for _, key := range index.Layers {
		table, err := readTable(ds.folders.cached, key)
		if err != nil {
			return nil, err
		}
		layers = append(layers, &remoteLayer{layerTable: table, fetcher: ds.fetcher, key: key, repo: repo})
	}
	return layers, nil
}
